"""The stored columns. The fields are in their stored order, and a column names another by its number."""

from typing import Annotated, Any, TypeAlias, get_args

import msgspec

from rlstash.tree.dtypes import DTypeCode

LARGEST_PAGE = 2 << 20

Count = Annotated[int, msgspec.Meta(ge=0)]


class Stream(msgspec.Struct, array_like=True, eq=False):
    """A flat array, whose bytes lie in consecutive blobs."""

    dtype: DTypeCode
    first_blob: Count
    page_sizes: list[Annotated[int, msgspec.Meta(gt=0, le=LARGEST_PAGE)]]


class Column(msgspec.Struct, array_like=True, eq=False, tag=str.lower):
    count: Count
    links: list[tuple[Count, Any]]  # the values that are stored as nodes too, by index. The node counts.

    def children(self) -> list[int]:
        """Return the columns that its values are made from."""
        return []

    def nodes(self) -> list[Any]:
        return [node for _, node in self.links]

    def streams(self) -> list[Stream]:
        return [field for field in msgspec.structs.astuple(self) if isinstance(field, Stream)]

    def blobs(self) -> list[int]:
        return [stream.first_blob + page for stream in self.streams() for page in range(len(stream.page_sizes))]


class Numbers(Column):
    values: Stream
    are_numpy: bool


class Strings(Column):
    lengths: Stream
    data: Stream
    are_text: bool


class Arrays(Column):
    ndim: Annotated[int, msgspec.Meta(ge=0, le=64)]
    shapes: Stream
    data: Stream
    flags: dict[str, Any]


class Rows(Column):
    """Values with the same fields, each of which is a column."""

    tag: str  # of their nodes
    class_name: str | None
    names: list[str]
    fields: Annotated[list[Count], msgspec.Meta(min_length=1)]

    def children(self) -> list[int]:
        return self.fields


class Groups(Column):
    """Containers of any length. Their items lie end to end in one column, and their keys in another."""

    tag: str
    setting: int | str | None  # a deque's `maxlen`, or a defaultdict's factory
    lengths: Stream
    items: Count
    keys: Count | None

    def children(self) -> list[int]:
        return [self.items] if self.keys is None else [self.items, self.keys]


class Choice(Column):
    """Values of several kinds. Each pick is a constant's index, or a variant's plus the number of constants."""

    picks: Stream
    constants: list[Any]
    variants: list[Count]

    def children(self) -> list[int]:
        return self.variants

    def nodes(self) -> list[Any]:
        return super().nodes() + self.constants


class Repeats(Column):
    """Values of another column. It holds the steps between their indices, which stay the same as a deque turns."""

    source: Count
    steps: Stream
    are_views: bool  # other arrays on the same memory, and not the very objects

    def children(self) -> list[int]:
        return [self.source]


class Nodes(Column):
    """Values that no other column can hold."""

    values: list[Any]

    def nodes(self) -> list[Any]:
        return super().nodes() + self.values


AnyColumn: TypeAlias = Numbers | Strings | Arrays | Rows | Groups | Choice | Repeats | Nodes
TAGS = frozenset(cls.__name__.lower() for cls in get_args(AnyColumn))


def read(stored: object) -> AnyColumn:
    column: AnyColumn = msgspec.convert(stored, AnyColumn)
    return column
