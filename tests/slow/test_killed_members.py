from harness.groups import run_while_killing


def test_2000_steps_have_the_right_sums_while_daemons_are_killed():
    run_while_killing(steps=2000, seed=5)
