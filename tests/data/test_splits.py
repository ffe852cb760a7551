import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfusion import data
from fastfusion.data.splits import hold_out


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*(st.integers(0, n) for n in (3, 4, 25, 60))), min_size=1, max_size=40), st.booleans())
def test_nothing_leaks_and_every_class_keeps_a_clip(clips, subjects_known):
    labels, subjects, recordings, digests = np.array(clips).T
    held, rule = hold_out(labels, subjects.astype(str) if subjects_known else None, recordings, digests, 0.3, 0)
    assert set(labels[~held]) == set(labels)
    for key in (recordings, subjects if "held out whole" in rule else digests):
        assert not set(key[held]) & set(key[~held])


def test_the_share_is_stratified_and_follows_the_seed():
    labels, distinct = np.repeat([0, 1, 2, 3], [100, 20, 2, 1]), np.arange(123)
    first, again, other = (hold_out(labels, None, distinct, distinct, 0.2, seed)[0] for seed in (0, 0, 1))
    assert np.bincount(labels[first], minlength=4).tolist() == [20, 4, 1, 0]
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_validation_split_comes_from_the_training_subjects():
    dataset = data.synthetic(subjects=8, trials=1)
    kept, held, _ = dataset.hold_out(dataset.splits["train"], 0.34)
    assert sorted([*kept, *held]) == dataset.splits["train"].tolist()
    assert len(set(dataset.subjects[held]) - set(dataset.subjects[kept])) == 2


def test_digests_do_not_change_between_releases(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(34.0).reshape(1, 17, 2))
    assert data.load(tmp_path / "a.npy").digests().tolist() == [17737797256869077768]
