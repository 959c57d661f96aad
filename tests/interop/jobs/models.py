#!/usr/bin/env python3
"""Trains small recommendation and language models against running ps tasks, and prints their results by name.

A model that TensorFlow fails to run gives {"error": MESSAGE}, so that the others are still heard.
"""

import argparse
import json
import os
import tempfile

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tf.layers and the RNN cells come from tf_keras

import tensorflow.compat.v1 as tf
from job_support import Cluster, plain
from models_ranking import dcn, deepfm, din, dlrm
from models_retrieval import factorisation, two_tower
from models_text import text_classifier, word2vec

MODELS = {m.__name__: m for m in (deepfm, dcn, dlrm, din, two_tower, factorisation, word2vec, text_classifier)}


def run(model, cluster):
    tf.Session.reset(cluster.target)
    with tempfile.TemporaryDirectory() as cluster.directory:
        try:
            return plain(model(cluster))
        except tf.errors.OpError as error:
            return {"error": error.message[-2000:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--ps", required=True)
    parser.add_argument("--worker", required=True)
    args = parser.parse_args()
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.ERROR)
    cluster = Cluster(args.ps.split(","), [args.worker], None)
    print(json.dumps({name: run(MODELS[name], cluster) for name in args.models}))


if __name__ == "__main__":
    main()
