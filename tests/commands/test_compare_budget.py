def test_a_comparison_that_was_cut_short_says_so(toy, cli):
    toy.configure("[search]\nmax_launches = 8")
    toy.history("100.00", "100.01")

    ran = cli("compare", *toy.ends, "--json")

    assert (ran.status, ran.target["verdict"], ran.target["launches"]) == (0, "compared", 8)
    assert ran.target["metrics"] and "max_launches" in ran.target["stopped"]
    assert "so far" in cli("report", "last").out.splitlines()[0]


def test_a_comparison_that_stops_after_one_pair_shows_its_readings(toy, cli):
    toy.configure("[search]\nmax_launches = 3")
    toy.history("100.00", "50.00")

    ran = cli("compare", *toy.ends)

    assert ran.status == 4 and "with one launch each" in ran.out and "speed 100 → 50 t/s" in ran.out
