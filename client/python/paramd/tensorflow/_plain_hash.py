"""The keys of strings, with nothing but TensorFlow's own ops: XXH3 of 64 bits, with seed 0.

XXH3 has a rule for each range of lengths, and each function here applies one to many strings at once. The constants
and the steps are those of xxHash's specification. All numbers are uint64, and wrap.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIMES_32 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIMES_64 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
_STRIPE, _STRIPES_IN_BLOCK = 64, 16

_xor = tf.bitwise.bitwise_xor

# ---- Arithmetic ----


def u64(numbers: Any) -> tf.Tensor:
    return tf.constant(np.array(numbers, np.uint64))


def shift_right(bits: tf.Tensor, distance: int) -> tf.Tensor:
    return tf.bitwise.right_shift(bits, u64(distance))


def xor_shift(bits: tf.Tensor, distance: int) -> tf.Tensor:
    return _xor(bits, shift_right(bits, distance))


def _rotate_left(bits: tf.Tensor, distance: int) -> tf.Tensor:
    return bits * u64(1 << distance) + shift_right(bits, 64 - distance)


def _halves(bits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The low one first."""
    return tf.bitwise.bitwise_and(bits, u64(2**32 - 1)), shift_right(bits, 32)


def _folded_product(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """The two halves of the product of 128 bits, combined by xor."""
    (left_low, left_high), (right_low, right_high) = _halves(left), _halves(right)
    cross_low, cross_high = _halves(left_high * right_low)
    middle = shift_right(left_low * right_low, 32) + cross_low + left_low * right_high
    return _xor(left * right, left_high * right_high + cross_high + shift_right(middle, 32))


def _sum(numbers: tf.Tensor, wanted: Any, axis: int) -> tf.Tensor:
    return tf.reduce_sum(numbers * tf.cast(wanted, tf.uint64), axis)


def _avalanche(bits: tf.Tensor) -> tf.Tensor:
    return xor_shift(xor_shift(bits, 37) * u64(0x165667919E3779F9), 32)


def _avalanche_of_xxh64(bits: tf.Tensor) -> tf.Tensor:
    return xor_shift(xor_shift(xor_shift(bits, 33) * u64(_PRIMES_64[1]), 29) * u64(_PRIMES_64[2]), 32)


# ---- Reading ----


def _secret(offsets: Any, size: int = 8) -> tf.Tensor:
    numbers = [int.from_bytes(_SECRET[offset : offset + size], "little") for offset in np.ravel(offsets)]
    return u64(np.array(numbers, np.uint64).reshape(np.shape(offsets)))


def _read(data: tf.Tensor, places: tf.Tensor, size: int = 8) -> tf.Tensor:
    """The little-endian number at each place. One outside the data reads as anything, and must not count."""
    byte_places = tf.clip_by_value(places[..., None] + tf.range(size, dtype=tf.int64), 0, tf.size(data, tf.int64) - 1)
    return tf.cast(tf.bitcast(tf.gather(data, byte_places), tf.uint64 if size == 8 else tf.uint32), tf.uint64)


def _mix_16(data: tf.Tensor, places: tf.Tensor, secret_offsets: Any) -> tf.Tensor:
    low, high = (_xor(_read(data, places + step), _secret(secret_offsets + step)) for step in (0, 8))
    return _folded_product(low, high)


# ---- The rules. Each takes the bytes of all strings, and where some of the strings start and end in them. ----


def _length(starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    return tf.cast(ends - starts, tf.uint64)


def _hash_empty(data: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(_avalanche_of_xxh64(_xor(_secret(56), _secret(64))), tf.shape(starts))


def _hash_up_to_3(data: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    first, middle, last = (tf.cast(tf.gather(data, at), tf.uint64) for at in (starts, (starts + ends) // 2, ends - 1))
    combined = last + _length(starts, ends) * u64(1 << 8) + first * u64(1 << 16) + middle * u64(1 << 24)
    return _avalanche_of_xxh64(_xor(combined, _xor(_secret(0, 4), _secret(4, 4))))


def _hash_up_to_8(data: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    multiplier = u64(0x9FB21C651E98DF25)
    bits = _xor(_read(data, ends - 4, 4) + _read(data, starts, 4) * u64(1 << 32), _xor(_secret(8), _secret(16)))
    bits = _xor(bits, _xor(_rotate_left(bits, 49), _rotate_left(bits, 24))) * multiplier
    return xor_shift(_xor(bits, shift_right(bits, 35) + _length(starts, ends)) * multiplier, 28)


def _hash_up_to_16(data: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    low = _xor(_read(data, starts), _xor(_secret(24), _secret(32)))
    high = _xor(_read(data, ends - 8), _xor(_secret(40), _secret(48)))
    swapped = tf.bitcast(tf.reverse(tf.bitcast(low, tf.uint8), [-1]), tf.uint64)
    return _avalanche(_length(starts, ends) + swapped + high + _folded_product(low, high))


def _hash_up_to_128(data: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    rounds = np.arange(4)
    from_start = _mix_16(data, starts[:, None] + 16 * rounds, 32 * rounds)
    from_end = _mix_16(data, ends[:, None] - 16 * (rounds + 1), 32 * rounds + 16)
    total = _sum(from_start + from_end, (ends - starts)[:, None] > 32 * rounds, 1)
    return _avalanche(_length(starts, ends) * u64(_PRIMES_64[0]) + total)


def _hash_up_to_240(data: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    early, late = 16 * np.arange(8), 16 * np.arange(8, 15)
    total = _length(starts, ends) * u64(_PRIMES_64[0]) + tf.reduce_sum(_mix_16(data, starts[:, None] + early, early), 1)
    places = starts[:, None] + late
    total = _avalanche(total) + _sum(_mix_16(data, places, late - 125), places + 16 <= ends[:, None], 1)
    return _avalanche(total + _mix_16(data, ends - 16, 119))


def _stripe_terms(data: tf.Tensor, places: tf.Tensor, secret_offsets: Any) -> tf.Tensor:
    """What the stripe at each place adds to the eight accumulators."""
    lanes = np.arange(8)
    words = _read(data, places[..., None] + 8 * lanes)
    low, high = _halves(_xor(words, _secret(np.add.outer(secret_offsets, 8 * lanes))))
    return low * high + tf.gather(words, lanes ^ 1, axis=-1)


def _hash_long(data: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    stripe_counts = (ends - starts - 1)[:, None] // _STRIPE  # without the last stripe, which may overlap them
    in_block = np.arange(_STRIPES_IN_BLOCK)

    def add_block(first_stripe: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        stripes, next_first = first_stripe + in_block, first_stripe + _STRIPES_IN_BLOCK
        terms = _stripe_terms(data, starts[:, None] + _STRIPE * stripes, 8 * in_block)
        sums += _sum(terms, (stripes < stripe_counts)[..., None], 1)
        scrambled = _xor(xor_shift(sums, 47), _secret(128 + 8 * np.arange(8))) * u64(_PRIMES_32[0])
        return next_first, tf.where(next_first <= stripe_counts, scrambled, sums)

    first_sums = u64([_PRIMES_32[2], *_PRIMES_64[:4], _PRIMES_32[1], _PRIMES_64[4], _PRIMES_32[0]])
    _, sums = tf.while_loop(
        lambda first_stripe, _: tf.reduce_any(first_stripe < stripe_counts),
        add_block,
        (tf.constant(0, tf.int64), tf.broadcast_to(first_sums, [tf.size(starts), 8])),
    )
    keyed = _xor(sums + _stripe_terms(data, ends - _STRIPE, 121), _secret(11 + 8 * np.arange(8)))
    total = tf.reduce_sum(_folded_product(keyed[:, ::2], keyed[:, 1::2]), 1)
    return _avalanche(_length(starts, ends) * u64(_PRIMES_64[0]) + total)


# Each rule, by the shortest length that it is for.
_RULES: dict[int, Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]] = {
    0: _hash_empty,
    1: _hash_up_to_3,
    4: _hash_up_to_8,
    9: _hash_up_to_16,
    17: _hash_up_to_128,
    129: _hash_up_to_240,
    241: _hash_long,
}


def _keys_of_vector(strings: tf.Tensor) -> tf.Tensor:
    lengths = tf.cast(tf.strings.length(strings), tf.int64)
    data, ends = tf.io.decode_raw(tf.strings.reduce_join(strings), tf.uint8), tf.cumsum(lengths)
    rule_numbers = tf.searchsorted(tf.constant(list(_RULES), tf.int64), lengths, side="right") - 1
    places = tf.dynamic_partition(tf.range(tf.size(strings)), rule_numbers, len(_RULES))
    hashes = []
    for rule, chosen in zip(_RULES.values(), places):
        apply_rule = functools.partial(rule, data, tf.gather(ends - lengths, chosen), tf.gather(ends, chosen))
        hashes.append(tf.bitcast(tf.cond(tf.size(chosen) > 0, apply_rule, lambda: u64([])), tf.int64))
    return tf.dynamic_stitch(places, hashes)


@functools.cache
def _shared_function() -> Any:
    """A model with many features then has the ops once."""
    with tf.init_scope():
        return tf.function(_keys_of_vector, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string))


def string_keys(strings: Any) -> tf.Tensor:
    strings = tf.convert_to_tensor(strings, tf.string)
    return tf.reshape(_shared_function()(tf.reshape(strings, [-1])), tf.shape(strings))
