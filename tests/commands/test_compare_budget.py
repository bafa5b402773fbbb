def test_a_comparison_that_was_cut_short_says_so(toy, cli):
    toy.configure("[search]\nmax_launches = 8")
    toy.history("100.00", "100.01")

    ran = cli("compare", *toy.ends, "--json")

    assert (ran.status, ran.target["verdict"], ran.target["launches"]) == (0, "compared", 8)
    assert ran.target["metrics"] and "max_launches" in ran.target["stopped"]
    assert "so far" in cli("report", "last").out.splitlines()[0]
