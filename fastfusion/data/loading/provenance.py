"""Who performs each clip and which recording it is from, by the clips' names where the dataset does not say."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fastfusion.data.core.catalogue import Entry
from fastfusion.data.core.options import SplitBy
from fastfusion.data.datasets.sides import side_named
from fastfusion.data.formats.names import HASH, MODALITY_WORDS, PERSON_WORDS, words
from fastfusion.data.splits import Suspicion, plain_number

_WORD_START = r"(?:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))"
_PERSON = re.compile(rf"{_WORD_START}(?i:(?:{PERSON_WORDS})(?:[-_ ]?id)?)[-_ ]?0*([0-9]+)")
_ABBREVIATIONS = [
    re.compile(rf"(?<![a-z]){letters}[-_]?0*([0-9]+)", re.IGNORECASE) for letters in ("(?:sub|pid|id)", "p", "s", "u")
]
_PIECE = re.compile(
    r"(?<![a-z])(?:cam(?:era)?|view|part|seg(?:ment)?|win(?:dow)?|chunk|aug(?:mented)?|copy)[-_ ]?[0-9]+|\([0-9]+\)"
    r"|\.s[0-9]+(?=(?:\.[a-z]+)?$)",  # Edge Impulse numbers a sample's segments .s1, .s2 and so on
    re.IGNORECASE,
)
_SPAN = re.compile(r"\[[^\[]*:[^\[]*\]$")
_WORDS_EXAMINED = 3


class Provenance(NamedTuple):
    subjects: list[str] | None
    recordings: list[str]
    suspicion: Suspicion | None = None
    notes: Sequence[str] = ()


def source_of(name: str) -> str:
    """A clip's name without its span."""
    return _SPAN.sub("", name)


def provenance_of(entries: list[Entry], split_by: SplitBy | None, *, is_benchmark: bool) -> Provenance:
    """Names that surely give everyone's subject are used. Those that only may are used if `split_by` says so."""
    names, subjects, notes = [entry.name for entry in entries], _given_subjects(entries), list[str]()
    if is_benchmark:  # its reader has said all that its names hold
        return Provenance(subjects if all(subjects) else None, [entry.recording or entry.name for entry in entries])
    doubt = None
    if not all(subjects):
        subjects, notes, doubt = _numbered_people(entries, subjects)
    if all(subjects) and not doubt:
        return Provenance(subjects, _recordings(entries, names, subjects), notes=notes)

    nobody = [""] * len(entries)
    recordings = _recordings(entries, names, nobody)
    if doubt:
        reason = doubt
    elif len(set(subjects) - {""}) > 1:
        stray = names[subjects.index("")]
        reason = f"{sum(map(bool, subjects)):,} of {len(names):,} clips name a subject, but not {stray}"
    elif subjects := _named_people(entries, recordings):
        example = next(name for name, subject in zip(names, subjects, strict=True) if subject)
        reason = f"{', '.join(sorted(set(subjects) - {''})[:4])} may be people, in names such as {example}"
        if split_by == "clip":  # if they are not, they may be the sensors or cameras of one recording
            unnamed = [re.sub(f"(?i){word}", "", name) for name, word in zip(names, subjects, strict=True)]
            recordings = _recordings(entries, unnamed, nobody)
    elif len(found := sorted({entry.possible_subject for entry in entries} - {""})) > 1:
        subjects = [entry.possible_subject for entry in entries]
        reason = f"the tables' {found[0]} and {found[1]} may be people (data.subject_column can name their column)"
    elif subjects := _counted_people(entries, recordings):
        first = next(clip for clip, subject in enumerate(subjects) if subject)
        reason = f"numbers such as the {subjects[first]} of {names[first]} may be people"
    else:
        return Provenance(None, recordings)
    if split_by != "subject":
        return Provenance(None, recordings, Suspicion(subjects, reason))
    notes = [f"Clips that name no subject are never held out: {subjects.count(''):,}."] * ("" in subjects)
    return Provenance(subjects, _recordings(entries, names, subjects), notes=notes)


def with_stated_subjects(entries: list[Entry], stated: list[str]) -> list[Entry]:
    """`stated` is what each clip's own file says, if anything. One name in all files is only a logger's default."""
    if len(set(stated) - {""}) < 2:
        return entries
    return [replace(entry, subject=entry.subject or own or None) for entry, own in zip(entries, stated, strict=True)]


def _given_subjects(entries: list[Entry]) -> list[str]:
    """As they are written, or "". One that is written both 1 and 01 gets the shorter form."""
    plain = {subject: plain_number(subject) for subject in {entry.subject or "" for entry in entries}}
    shortest = {plain[subject]: subject for subject in sorted(plain, key=len, reverse=True)}
    return [shortest[plain[entry.subject or ""]] for entry in entries]


def _without_class(name: str, label: str) -> str:
    return "/".join(part for part in name.split("/") if part != label)


def _bare_name(entry: Entry) -> str:
    """Without the class, the span and the number of a piece, none of which tells who performs."""
    return _PIECE.sub("", _without_class(source_of(entry.name), entry.label))


def _numbered_people(entries: list[Entry], known: list[str]) -> tuple[list[str], list[str], str | None]:
    """Completes `known` from words such as subject3 or, failing that, from abbreviations such as P03, with a note.

    The last result is the doubt where two letters could each mean the person. The one with more values is then taken.
    """
    names = list(map(_bare_name, entries))

    def completed(pattern: re.Pattern[str]) -> list[str]:
        return [subject or ["", *pattern.findall(name)][-1] for subject, name in zip(known, names, strict=True)]

    spelled_out, readings = completed(_PERSON), []
    for pattern in _ABBREVIATIONS if len(set(spelled_out) - {""}) < 2 else ():
        found = completed(pattern)
        counts = Counter(filter(None, found))
        # Most clips have one, and it recurs, which the number of a sample would not.
        if len(counts) > 1 and 2 * counts.total() >= len(found) and counts.total() >= 2 * len(counts):
            readings.append((found, next(filter(None, map(pattern.search, names)))))
            if pattern is _ABBREVIATIONS[0]:  # it says more than a single letter does
                break
    if not readings:
        return spelled_out, [], None
    (found, example), *others = sorted(readings, key=lambda reading: -len(set(reading[0])))
    if others:
        return found, [], f"the {example[0]} of {example.string} may be a person, unless {others[0][1][0]} is"
    return found, [f"Subjects are read from the names, such as {example[0]} in {example.string}."], None


def _counted_people(entries: list[Entry], recordings: list[str]) -> list[str]:
    """Each clip's number, if one recurs among the classes with several takes in each, like the 3 of dancer3_take1."""
    each = [re.findall("[0-9]+", HASH.sub("0000", _bare_name(entry))) for entry in entries]
    each = [own if all(len(number) < 4 for number in own) else [] for own in each]  # not a date or a serial number
    for place in range(_WORDS_EXAMINED):
        found = [plain_number(own[place]) if place < len(own) - 1 else "" for own in each]
        people = _recurring(found, entries)
        takes = {(entry.label, own, take) for entry, own, take in zip(entries, found, recordings, strict=True) if own}
        if len(people) > 1 and len(takes) >= 1.5 * len({take[:2] for take in takes}):
            return found
    return []


def _recurring(found: list[str], entries: list[Entry]) -> set[str]:
    """Of each clip's word, those that occur in several classes, provided that nearly all clips have such a one."""
    classes = Counter(word for word, _ in {(w, entry.label) for w, entry in zip(found, entries, strict=True) if w})
    recurring = {word for word, count in classes.items() if count > 1}
    return recurring if sum(word in recurring for word in found) >= 0.8 * len(found) else set()


def _named_people(entries: list[Entry], recordings: list[str]) -> list[str]:
    """Each clip's word, if nearly all names have a word in one place that recurs among the classes, as "anna" would."""
    of_labels = {word for label in {entry.label for entry in entries} for word in words(label)}
    each = [words(re.sub(r"\.[a-z]\w{1,8}$", "", entry.name.partition("[")[0])) for entry in entries]
    telling = {
        word
        for word in set().union(*each) - of_labels
        if word.isalpha() and not side_named(word) and not any(w.fullmatch(word) for w in MODALITY_WORDS.values())
    }
    each = [[word for word in own if word in telling] + [""] * _WORDS_EXAMINED for own in each]
    for place in range(_WORDS_EXAMINED):
        found = [own[place] for own in each]
        # Two words within one recording are rather left and right, or wrist and ankle.
        fewest = 2 if len(set(zip(recordings, found, strict=True))) == len(set(recordings)) else 3
        if len(_recurring(found, entries)) >= fewest:
            written = {word.lower(): word for entry in entries for word in re.findall(r"[^\W\d_]+", entry.name)}
            return [written.get(word, word) for word in found]
    return []


def _recordings(entries: list[Entry], names: list[str], subjects: list[str]) -> list[str]:
    """Clips are one recording if their names differ only in the number of a piece or a camera (take1_part2), or in
    words after their first number (take1_wrist, take1_flipped)."""
    recordings = [entry.recording or entry.name for entry in entries]
    classes: dict[object, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for clip, (entry, name) in enumerate(zip(entries, names, strict=True)):
        if entry.recording:
            continue
        whole = _PIECE.sub("", _without_class(name, entry.label))
        if numbers := re.findall("[0-9]+", whole):
            start = f"{subjects[clip]}/{entry.label}/"
            recordings[clip] = start + whole
            classes[entry.label][start + whole.partition(numbers[0])[0] + " ".join(numbers)].append(clip)
    for takes in classes.values():
        size = sum(map(len, takes.values()))
        # A number that most of a class shares, such as a year, is not that of a take.
        for clips in (clips for clips in takes.values() if 2 * len(clips) <= size):
            for clip in clips:
                recordings[clip] = recordings[clips[0]]
    return recordings
