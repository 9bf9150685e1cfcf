"""Runs one of OpenSpiel's solvers: FOLDER SOLVER FORM."""

import pickle
import sys

import numpy as np
import pyspiel
from open_spiel.python import policy
from open_spiel.python.algorithms import cfr, external_sampling_mccfr, fictitious_play, outcome_sampling_mccfr

import rlstash
from killed_programs import fingerprint

folder, name, form = sys.argv[1:]
np.random.seed(0)
game = pyspiel.load_game("kuhn_poker")


def deep_cfr(game):
    from open_spiel.python.pytorch.deep_cfr import DeepCFRSolver

    batches = {"batch_size_advantage": 4, "batch_size_strategy": 4}  # or it trains on rows that it never wrote
    return DeepCFRSolver(game, [4], [4], num_iterations=1, num_traversals=5, memory_capacity=20, **batches)


make_solver, method = {
    "CFR": (cfr.CFRSolver, "evaluate_and_update_policy"),
    "CFR+": (cfr.CFRPlusSolver, "evaluate_and_update_policy"),
    "external sampling": (external_sampling_mccfr.ExternalSamplingSolver, "iteration"),
    "outcome sampling": (outcome_sampling_mccfr.OutcomeSamplingSolver, "iteration"),
    "fictitious play": (lambda game: fictitious_play.XFPSolver(game, save_oracles=True), "iteration"),
    "Deep CFR": (deep_cfr, "solve"),
    "native CFR": (pyspiel.CFRSolver, "evaluate_and_update_policy"),
    "native outcome sampling": (pyspiel.OutcomeSamplingMCCFRSolver, "run_iteration"),
}[name]
solver = make_solver(game)
if form == "as advised":
    rlstash.register(type(solver), get=pickle.dumps, set=lambda _, data: pickle.loads(data))

run = rlstash.Run(folder)
for step in run.steps({"solver": solver}, 8, every=2) if form == "steps" else run.loop(range(8), every=2):
    getattr(solver, method)()
    average = solver if name == "Deep CFR" else solver.average_policy()
    table = policy.tabular_policy_from_callable(game, average.action_probabilities)
    print(f"step {step}:", fingerprint(table.action_probability_array))
print("end:", fingerprint(solver.get_empirical_metagame(1) if name == "fictitious play" else 0))
