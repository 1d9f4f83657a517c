"""A directory of images as a table: `[PART/]CLASS/.../FILE`, where PART is train, validation or test."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.formats.files import File
from tmlc_dist.data.formats.table import MemoryTable, Table
from tmlc_dist.data.images.cells import IMAGE_SUFFIX
from tmlc_dist.data.names import format_list, split_part_name
from tmlc_dist.data.schema import Schema
from tmlc_dist.errors import DataError
from tmlc_dist.support import storage

IMAGE_FORMAT, IMAGE_COLUMN, SUBDIRECTORY_COLUMN = "images", "image", "subdirectory"
_MIN_IMAGES_PER_TEXT_FILE = 5


@dataclass(frozen=True)
class ImageSet(File):
    """A directory of images, or one image."""

    paths: tuple[str, ...] = field(default=(), compare=False)  # relative to `directory`
    directory: str = ""
    excluded: tuple[str, ...] = field(default=(), compare=False)  # the directory's other files

    @property
    def format(self) -> str:
        return IMAGE_FORMAT


def find_image_set(
    location: str, images: Sequence[File], tables: Sequence[File], others: Sequence[File]
) -> ImageSet | None:
    """Return the `images` at `location` as one table, unless its `tables` are the data.

    Beside images in class directories, a few text files such as classes.txt are no data, unless they list images.
    """
    if not images:
        return None
    if not (first := images[0]).relative_path:
        return ImageSet(first.root, "", location, paths=(first.base_name,), directory=storage.get_parent(first.root))
    paths = tuple(image.relative_path for image in images)
    if tables and not (
        len(set(map(posixpath.dirname, paths))) > 1
        and len(paths) >= _MIN_IMAGES_PER_TEXT_FILE * len(tables)
        and all(map(_is_description_file, tables))
    ):
        return None
    excluded = tuple(file.relative_path for file in (*tables, *others))
    return ImageSet(first.root, "", location.rstrip("/"), paths=paths, directory=first.root, excluded=excluded)


def _is_description_file(file: File) -> bool:
    is_text = file.base_name.lower().endswith(".txt")
    return is_text and not IMAGE_SUFFIX.search(file.read_prefix(1 << 12).decode(errors="replace"))


def open_image_sets(files: Sequence[File], group: str | None, schema: Schema | None) -> dict[File, Table]:
    """Open those of `files` that are image sets. Their column takes the name of the model's only image column."""
    names = {e.column for view in schema or () for e in view.encoders if isinstance(e, ImageEncoder)}
    column = names.pop() if len(names) == 1 else IMAGE_COLUMN
    return {
        file: ImageSetTable(file, column, len(files) > 1, group == SUBDIRECTORY_COLUMN)
        for file in files
        if isinstance(file, ImageSet)
    }


class ImageSetTable(MemoryTable):
    """The columns are the id, the image's path, and the label and the split if the directories give them."""

    in_memory = False
    has_final_labels = True

    def __init__(self, file: ImageSet, image_column: str, has_siblings: bool, has_subdirectories: bool) -> None:
        """With `has_siblings`, or if the directory is one part of a split, its name makes the ids unique."""
        self._file = file
        levels = [path.split("/")[:-1] for path in file.paths]
        # A level that all images share, as after extracting an archive, is no class unless it is the last.
        while all(len(names) > 1 for names in levels) and len({names[0] for names in levels}) == 1:
            levels = [names[1:] for names in levels]
        is_prefixed = file.directory == file.root and (has_siblings or split_part_name(file.stem)[1])
        id_column = "id" if image_column != "id" else "sample_id"
        columns: dict[str, Sequence[str | None]] = {
            id_column: [f"{file.base_name}/{path}" for path in file.paths] if is_prefixed else file.paths,
            image_column: file.paths,
        }
        if parts := _find_parts(file.name, levels):
            columns["split"], levels = [parts[names[0]] for names in levels], [names[1:] for names in levels]
            levels = _strip_part_names(levels, columns["split"])
        if any(levels):
            columns["label"] = [names[0] if names else None for names in levels]
        if has_subdirectories:
            columns[SUBDIRECTORY_COLUMN] = [names[1] if len(names) > 1 else None for names in levels]
        elif len(nested := {names[1] for names in levels if len(names) > 1}) > 1:
            self.notes = (
                f"The class directories have subdirectories ({format_list(sorted(nested), 3)}). If each is one patient "
                f"or video, pass --group {SUBDIRECTORY_COLUMN}.",
            )
        super().__init__(file.name, {name: pa.array(cells, pa.large_string()) for name, cells in columns.items()})
        self.roles = {role: role if role in columns else None for role in ("label", "split")} | {"id": id_column}
        self.image_columns, self.excluded = (image_column,), file.excluded

    def get_directories(self, row: int) -> tuple[str, ...]:
        return (self._file.directory,)


def _find_parts(name: str, levels: list[list[str]]) -> dict[str, str]:
    """Map each top directory to its part, or return {} if they are classes. A class may be named `train` too."""
    parts = {top: split_part_name(top)[1] for top in {names[0] if names else "" for names in levels}}
    train_classes = {names[1] for names in levels if len(names) > 1 and parts[names[0]] == "train"}
    if len(train_classes) < 2 and not (train_classes and all(parts.values())):
        return {}
    if len(set(parts.values()) - {None}) < 2:
        return {}
    if unexpected := sorted(top or "the top directory" for top, part in parts.items() if part is None):
        raise DataError(
            f"{name} is split into train and test, but also has images in {format_list(unexpected)}. "
            "Move them into a part, or pass the directories of the parts to --data."
        )
    return {top: part for top, part in parts.items() if part}


def _strip_part_names(levels: list[list[str]], parts: Sequence[str | None]) -> list[list[str]]:
    """Drop a level that repeats the part's name in all its images, as in seg_train/seg_train/CLASS."""
    is_repeated = [
        bool(names) and split_part_name(names[0])[1] == part for names, part in zip(levels, parts, strict=True)
    ]
    kept = {part for part, repeats in zip(parts, is_repeated, strict=True) if not repeats}
    return [names if part in kept else names[1:] for names, part in zip(levels, parts, strict=True)]
