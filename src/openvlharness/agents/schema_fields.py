"""A JSON Schema as a tree of records, whose leaves are the fields to fill."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from openvlharness.agents.schema_coercion import enum_options, item_schema
from openvlharness.base.schemas import SchemaChecker, schema_type
from openvlharness.base.text import Json

MAX_SCHEMA_DEPTH = 4


@dataclass(frozen=True, kw_only=True)
class SchemaField:
    """A leaf of a JSON Schema: a scalar, or a list of scalars or of records."""

    path: tuple[str, ...]
    schema: Json
    """The first of `variants`, with the field's own description."""
    variants: list[Json]
    """The alternative schemas of the scalar, or of each list item. Empty if it is no scalar."""
    is_list: bool
    nullable: bool
    required: bool
    positions: list[list[Json]]
    """For a tuple, the variants of each item."""
    item: SchemaRecord | None = None
    """For a list of records, their fields, with paths that start at the record."""

    @property
    def is_constant(self) -> bool:
        """Whether the field has only one possible value, and so needs no question."""
        is_only_value = len(self.variants) == 1 and len(enum_options(self.schema)) == 1
        return is_only_value and bool(self.path) and not self.is_list and not self.nullable


@dataclass(frozen=True)
class SchemaRecord:
    """An object in a JSON Schema, whose fields are filled one by one."""

    fields: dict[str, SchemaField | SchemaRecord]
    required: frozenset[str]
    nullable: bool


def parse_schema(
    checker: SchemaChecker,
    schema: object,
    path: tuple[str, ...] = (),
    *,
    required: bool = True,
    depth: int = 0,
) -> SchemaField | SchemaRecord:
    """Parse a part of `checker`'s schema into its fields."""
    variants = checker.variants(schema)
    nullable = any(schema_type(v) == "null" or None in enum_options(v) for v in variants)
    variants = [v for v in variants if schema_type(v) != "null"] or [{"const": None}]
    first = _merge_records(variants) or variants[0]
    if first.get("properties") and depth < MAX_SCHEMA_DEPTH:
        names = frozenset(first.get("required", ()))
        fields = {
            key: parse_schema(checker, each, (*path, key), required=key in names, depth=depth + 1)
            for key, each in first["properties"].items()
        }
        return SchemaRecord(fields, names, nullable)
    positions, item = [], None
    if is_list := schema_type(first) == "array":
        fixed = first.get("prefixItems") or first.get("items")
        if isinstance(fixed, list):
            positions = [checker.variants(each) for each in fixed]
        elif depth < MAX_SCHEMA_DEPTH:
            item = parse_schema(checker, fixed, depth=depth + 1)
        variants = [v for each in positions for v in each]
        variants = variants or checker.variants(item_schema(first, 0))
    described = {key: first[key] for key in ("description",) if key in first}
    scalars = [described | v for v in variants if schema_type(v) not in ("object", "array", "null")]
    return SchemaField(
        path=path,
        schema=scalars[0] if scalars else described,
        variants=scalars,
        is_list=is_list,
        nullable=nullable,
        required=required,
        positions=positions,
        item=item if isinstance(item, SchemaRecord) else None,
    )


def _merge_records(variants: list[Json]) -> Json | None:
    """Merge a union of object schemas into one with all their fields. Validation picks later."""
    if len(variants) < 2 or not all(variant.get("properties") for variant in variants):
        return None
    fields: dict[str, list[Json]] = {}
    for variant in variants:
        for name, field in variant["properties"].items():
            fields.setdefault(name, []).append(field)
    required = [name for name in fields if all(name in v.get("required", ()) for v in variants)]
    properties = {name: {"anyOf": each} for name, each in fields.items()}
    return {"properties": properties, "required": required}


def leaf_fields(part: SchemaField | SchemaRecord) -> Iterator[SchemaField]:
    if isinstance(part, SchemaField):
        yield part
    else:
        for field in part.fields.values():
            yield from leaf_fields(field)
