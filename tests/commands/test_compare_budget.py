def test_a_comparison_that_was_cut_short_says_so(toy, cli):
    toy.configure("[search]\nmax_launches = 8")
    toy.history("100.00", "100.01")

    ran = cli("compare", *toy.ends)

    assert ran.status == 0 and ran.out.startswith("No clear difference so far")
    assert "same command" in ran.out
