IMPORTS = ["flax.linen", "chex", "seaborn"]  # gymnax itself starts JAX


def test_gymnax_with_a_flashbax_buffer(launcher, tmp_path):
    launcher.assert_exact(tmp_path, "gymnax_dqn.py", kills=[4])
