import os

from fastfusion.data.sampling.frame_cache import BoundedCache

ENTRY = 100  # bytes on disk: 96 and a checksum


def use(cache, keys):
    """The keys that had to be made."""
    made = []
    for key in keys:
        assert cache.get(key, lambda key=key: made.append(key) or key.encode() * 96) == key.encode() * 96
    return "".join(made)


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_an_entry_is_made_once_even_across_runs(tmp_path):
    assert use(BoundedCache(tmp_path, 9 * ENTRY), "abab") == "ab"
    assert use(BoundedCache(tmp_path, 9 * ENTRY), "abc") == "c"


def test_an_epoch_larger_than_the_cache_keeps_what_fits(tmp_path):
    cache = BoundedCache(tmp_path, 2 * ENTRY)
    assert use(cache, "abcd" * 2) == "abcd" + "cd"
    assert (size(tmp_path), cache.unstored) == (2 * ENTRY, {"c", "d"})


def test_the_entry_used_longest_ago_makes_room(tmp_path):
    use(BoundedCache(tmp_path, 3 * ENTRY), "abc")
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    use(BoundedCache(tmp_path, 3 * ENTRY), "ac")
    use(BoundedCache(tmp_path, 3 * ENTRY), "d")
    assert size(tmp_path) == 3 * ENTRY
    assert use(BoundedCache(tmp_path, 3 * ENTRY), "acdb") == "b"


def test_entries_that_another_process_wrote_count(tmp_path):
    first, second = BoundedCache(tmp_path, 2 * ENTRY), BoundedCache(tmp_path, 2 * ENTRY)
    use(first, "ab")
    assert use(second, "abc") == "c"
    assert size(tmp_path) == 2 * ENTRY


def test_a_damaged_entry_is_made_again(tmp_path):
    use(BoundedCache(tmp_path, ENTRY), "a")
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert use(BoundedCache(tmp_path, ENTRY), "aa") == "a"


def test_without_a_usable_folder_or_a_size_nothing_is_kept(tmp_path):
    (tmp_path / "file").touch()
    assert use(BoundedCache(tmp_path / "file" / "cache", ENTRY), "aa") == "aa"
    assert use(BoundedCache(tmp_path / "off", 0), "aa") == "aa"
    assert not (tmp_path / "off").exists()
