# -*- coding: utf-8 -*-  # noqa: UP009
"""Writes the files in this folder with the real packages, which the tests then do not need.

Run it here twice, as `python - < make.py`, so that dill stores no path.
With Python 3, tensorflow-cpu 2.22, deepdish 0.3.7, tables 3.11, joblib and dill.
With Python 2.7, numpy 1.16, joblib 0.13 and dill 0.2.8. Then gzip deepdish.h5, which is mostly zeros.
"""

import collections
import pickle
import sys
import types

import dill
import joblib
import numpy as np

Moments = collections.namedtuple("Moments", "mu nu")


class Agent(object):  # noqa: UP004
    def __init__(self):
        self.table, self.schedule = np.arange(3.0), lambda step: step


def write(name, data):
    with open(name, "wb") as file:
        file.write(data)


weights = np.arange(120, 132, dtype="f4").reshape(3, 4)
plain = {"w": weights, "f": np.asfortranarray(weights), "objects": np.array([1, "a", None], object), "name": "ppo"}
python = "py" + str(sys.version_info[0])
write(python + "-dill.pkl", dill.dumps(dict(plain, agent=Agent(), moments=Moments(weights, 2)), 2))
joblib.dump(plain, python + "-joblib.pkl")

if python == "py2":
    for protocol in (0, 1):
        write("py2-protocol" + str(protocol) + ".pkl", pickle.dumps(plain, protocol))
    np.savez("py2.npz", **plain)
    sys.exit()

for codec in ("zlib", "bz2", "xz", "lzma"):
    joblib.dump(plain, "py3-joblib-" + codec + ".pkl", compress=(codec, 3))

import tensorflow as tf  # noqa: E402

v1 = tf.compat.v1
with tf.Graph().as_default():
    for dtype in ("float16", "float64", "int8", "int32", "uint8", "uint16", "uint64", "bool", "complex64", "bfloat16"):
        v1.Variable(tf.cast([[0, 1], [1, 0]], dtype), name="types/" + dtype)
    v1.Variable([b"ab", b"", b"x" * 200], name="text")
    v1.Variable(np.int64(77), name="global_step")
    for axis in (0, 1):
        partitioner, start = v1.fixed_size_partitioner(2, axis), v1.constant_initializer(0)
        whole = v1.get_variable("parts" + str(axis), (140, 2), initializer=start, partitioner=partitioner)
        for part, value in zip(whole, np.split(np.arange(280.0).reshape(140, 2), 2, axis)):  # noqa: B905
            v1.add_to_collection("fill", part.assign(value))
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        session.run(v1.get_collection("fill"))
        v1.train.Saver(save_relative_paths=True).save(session, "tf1/model", write_meta_graph=False)
        single = v1.train.Saver(v1.global_variables("global_step"), write_version=1)
        single.save(session, "./tf-v1", write_meta_graph=False, write_state=False)

np.object, np.unicode_, np.string_, np.ComplexWarning = object, np.str_, np.bytes_, np.exceptions.ComplexWarning
import deepdish  # noqa: E402

loop = [1]
loop.append(loop)
content = {
    "weights": {"fc_dot_weight": np.arange(400, dtype="f4"), "bn_dot_num_batches_tracked": np.array(3)},
    "theta_dot_max": 8.0,
    "timesteps_training_br": 500,
    "kinds": (True, None, "é", b"A sentence.", 2**70, {1: 2}, types.SimpleNamespace(a=1), np.array(["ab", "é"])),
    "loop": loop,
}
deepdish.io.save("deepdish.h5", content, compression="blosc")
