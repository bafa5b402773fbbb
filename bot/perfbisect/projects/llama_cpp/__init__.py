"""llama.cpp, from b1003 on."""
