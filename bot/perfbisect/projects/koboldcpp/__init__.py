"""KoboldCpp: built with make, measured over its HTTP API, and followed into the llama.cpp that it merges."""
