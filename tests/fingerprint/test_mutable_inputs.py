"""A value that a function both reads and changes counts as the program set it, not as a pass left it."""

from asyncpipe._fingerprint.digest import fingerprints
from asyncpipe._fingerprint.mutable_inputs import MutableInputs
from asyncpipe._fingerprint.mutations import Mutations


def mutable_inputs(function):
    def no_substitute(value):
        return None

    mutations = Mutations()
    fingerprints([function], no_substitute, mutations)
    return MutableInputs([function], mutations, no_substitute)


def encoder(vocabulary):
    def encode(word):
        return vocabulary.setdefault(word, len(vocabulary))

    return encode


def test_a_log_and_a_counter_are_not_inputs():
    log = []
    calls = 0

    def logged(x):
        nonlocal calls
        calls += 1
        log.append(x)
        return x

    assert not mutable_inputs(logged)


def test_a_vocabulary_counts_although_the_fingerprint_leaves_it_out():
    one = encoder({"a": 0})
    other = encoder({"b": 0})
    assert fingerprints([one]) == fingerprints([other])
    assert list(dict(mutable_inputs(one).digests)) == ["vocabulary in encode"]
    assert mutable_inputs(one).digests != mutable_inputs(other).digests


def test_what_a_pass_changed_is_no_change_but_a_later_edit_is():
    vocabulary = {"a": 0}
    encode = encoder(vocabulary)
    first = mutable_inputs(encode)
    encode("b")
    first.record_changes()
    assert mutable_inputs(encode).digests == first.digests
    vocabulary["c"] = 2
    assert mutable_inputs(encode).digests != first.digests
