"""The files that a path, a folder or a glob stands for, and their formats."""

import glob
import os
import re
from pathlib import Path

from plait.data.files.opening import DataFile
from plait.errors import Refusal, nearest

_FORMATS = {
    **dict.fromkeys(("jsonl", "json", "ndjson"), "json"),
    **dict.fromkeys(("txt", "text", "md"), "prose"),
    **{"csv": "csv", "tsv": "tsv", "tab": "tsv", "parquet": "parquet", "pq": "parquet", "arrow": "arrow"},
}
_PACKED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
_HIDDEN = re.compile(r"\.|__|~\$")
_JUNK = re.compile(
    r"(readme(\.\w+|[-_.][^.]*(\.(txt|md|rst))?)?|(licen[cs]e|copying|notice|changelog)(\.(txt|md))?|thumbs\.db"
    r"|desktop\.ini|_success|(dataset_infos?|dataset_dict)\.json|.*(~|\.(bak|tmp|lock|crc|md5|sha256)))",
    re.IGNORECASE,
)


def file_format(name: str) -> str | None:
    return _FORMATS.get(Path(_PACKED.sub("", name.lower())).suffix[1:])


def files_at(place: str, path: Path) -> list[DataFile]:
    """All the files, whatever their split or format, in the order in which people count: part2 before part10."""
    try:
        if path.is_dir():
            root, paths = path, _in_folder(path)
        elif path.exists():
            root, paths = path.parent, [path]
        else:
            root, paths = _matches(place, path)
        for each in (each for each in paths if root != path or file_format(each.name)):
            if not each.exists():
                raise Refusal(f"{place}: {each} is a link to a file that is gone. Mend or remove it.")
            if not each.is_file():
                raise Refusal(f"{place}: {each} is a pipe or a device, which can't be read twice. Save it to a file.")
    except OSError as error:
        raise Refusal(f"{place}: {error.filename} can't be read ({error.strerror}). Check its permissions.") from None
    return sorted((DataFile(each, str(each.relative_to(root))) for each in paths), key=_natural_order)


def _in_folder(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    paths, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _HIDDEN.match(name))
        paths += [path for name in names if not _is_junk(path := Path(parent, name))]
    return paths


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
    paths = [root / each for each in matches if not _is_junk(root / each) and "__MACOSX" not in each.parts]
    if files := [path for path in paths if not path.is_dir()]:
        return root, files
    raise Refusal(f"{place} matches no data files. Check the pattern: * stays within a folder, and **/ goes below it.")


def _is_junk(path: Path) -> bool:
    is_of_datasets = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return bool(_HIDDEN.match(path.name) or _JUNK.fullmatch(path.name) or is_of_datasets)


def _natural_order(file: DataFile) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", file.name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
