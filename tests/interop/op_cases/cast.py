import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases


@cases("Cast")
def casts(op):
    types = [dtype for dtype in op.types("SrcT") if dtype != tf.string]
    for source in types:
        for target in types:
            yield Case(op.values(source, (9,), 0 if target.is_unsigned else -100, 100), DstT=target, tolerance=0)
            if source.is_floating and target.is_floating:
                yield Case(op.special_values(source), DstT=target, tolerance=0)
                yield Case(op.values(source, (50,)), DstT=target, Truncate=True, tolerance=0)
    for narrow in (tf.float16, tf.bfloat16):
        yield Case(np.arange(1 << 16, dtype=np.uint16).view(narrow.as_numpy_dtype), DstT=tf.float32, tolerance=0)
        yield Case(np.float32(2 ** op.random.uniform(-27, 17, 5000)), DstT=narrow, tolerance=0)
    for shape in SHAPES:
        yield Case(op.values(tf.int64, shape), DstT=tf.float32)
    yield Case(["a"], DstT=tf.float32)
