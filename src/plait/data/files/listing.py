"""The files that a path, a folder or a glob stands for, and their formats."""

import glob
import os
import re
from pathlib import Path

from plait.data.files.opening import File
from plait.data.files.splits import Split
from plait.errors import Refusal, nearest, some

_FORMATS = {
    **dict.fromkeys(("jsonl", "json", "ndjson"), "json"),
    **dict.fromkeys(("txt", "text", "md"), "prose"),
    **{"csv": "csv", "tsv": "tsv", "tab": "tsv", "parquet": "parquet", "pq": "parquet", "arrow": "arrow"},
}
_PACKED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
_HIDDEN = re.compile(r"\.|__|~\$")
_JUNK = re.compile(
    r"(readme([-_.].*)?|(licen[cs]e|copying|notice|changelog)(\.(txt|md))?|thumbs\.db|desktop\.ini|_success"
    r"|(dataset_infos?|dataset_dict|state)\.json|.*(~|\.(bak|tmp|lock|crc|part|crdownload|md5|sha256)))",
    re.IGNORECASE,
)


def format_of(name: str) -> str | None:
    return _FORMATS.get(Path(_PACKED.sub("", name.lower())).suffix[1:])


def files_at(place: str, path: Path) -> list[File]:
    """All the files, whatever their split, in the order in which people count: part2 before part10."""
    try:
        if path.is_dir():
            root, paths = path, _in_folder(place, path)
        elif path.exists():
            root, paths = path.parent, [path]
        else:
            root, paths = _matches(place, path)
        for each in paths:
            if not each.exists():
                raise Refusal(f"{place}: {each} is a link to a file that is gone. Mend or remove it.")
            if not each.is_file():
                raise Refusal(f"{place}: {each} is a pipe or a device, which can't be read twice. Save it to a file.")
    except OSError as error:
        raise Refusal(f"{place}: {error.filename} can't be read ({error.strerror}). Check its permissions.") from None
    return sorted((File(each, str(each.relative_to(root))) for each in paths), key=_natural_order)


def of_split(place: str, files: list[File], split: Split, is_folder: bool) -> list[File]:
    by_split: dict[str | None, list[File]] = {}
    for file in files:
        by_split.setdefault(_split_of(file, split), []).append(file)
    words = [word for word in by_split if word]
    if len(by_split) == 1 and not split.name and not (is_folder and words):
        chosen = files  # nothing says that these are of another split, or a glob has asked for just these
    elif None in by_split and split.is_training and not (is_folder and set(words) & set(split.wanted)):
        chosen = [file for file in files if _split_of(file, split) in (None, *split.wanted)]
    else:
        chosen = by_split[split.among(place, words)]
    prose = [file.name for file in chosen if format_of(file.name) == "prose"]
    if is_folder and 0 < len(prose) < len(chosen):
        suffix = next(file.path.suffix for file in chosen if format_of(file.name) != "prose")
        raise Refusal(
            f"{place} holds plain text ({some(prose, 2)}) beside files of rows, and it may be notes or data. "
            f"Name the files with a glob, such as *{suffix}"
        )
    return chosen


def _split_of(file: File, split: Split) -> str | None:
    if format_of(file.name) != "prose":
        return split.word_in(file.name)
    # Documents have titles, and `the-great-train-robbery.txt` is no split: here the word must stand alone.
    parts = [re.sub(r"[-_]?\d.*", "", part) for part in re.split(r"[/.]", file.name.lower())]
    return next((part for part in reversed(parts) if split.word_in(part) == part), None)


def _in_folder(place: str, folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    paths, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _HIDDEN.match(name))
        paths += [Path(parent, name) for name in names if not _is_junk(name)]
    if data := [path for path in paths if format_of(path.name)]:
        return data
    others = f", only {some(sorted(path.name for path in paths))}" if paths else ""
    raise Refusal(
        f"{place} is a folder with no data files{others}. It needs JSON, CSV, TSV, Parquet, Arrow or .txt files: "
        "unpack archives, and name files with other endings by a glob."
    )


def _matches(place: str, pattern: Path) -> tuple[Path, list[Path]]:
    # What exists is taken literally, so that a folder may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.exists())
    rest = pattern.relative_to(root)
    if not re.search(r"[*?[]", str(rest)):
        like = nearest(rest.parts[0], (path.name for path in root.iterdir()), cutoff=0.6) if root.is_dir() else ""
        raise Refusal(
            f"{place} doesn't exist. " + (f"The nearest name in {root} is {like}." if like else "Check the path.")
        )
    matches = [Path(name) for name in glob.glob(str(rest), root_dir=root, recursive=True)]  # noqa: PTH207
    paths = [root / each for each in matches if not _is_junk(each.name) and "__MACOSX" not in each.parts]
    if files := [path for path in paths if not path.is_dir()]:
        return root, files
    raise Refusal(f"{place} matches no data files. Check the pattern: * stays within a folder, and **/ goes below it.")


def _is_junk(name: str) -> bool:
    return bool(_HIDDEN.match(name) or _JUNK.fullmatch(name))


def _natural_order(file: File) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", file.name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
