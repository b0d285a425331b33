"""Hypothesis strategies that mutate one value of a valid JSON document."""

import copy

from hypothesis import strategies as st

from tests.support.parser_inputs import texts

scalars = st.one_of(
    st.sampled_from([None, True, False, 0, -1, 1, 7, 2**63, 10**30, 0.5, -0.0, 1e308, "", " "]),
    texts,
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=5,
)


def value_paths(data, path=()):
    """Yield the key path of every value in nested dictionaries and lists."""
    parts = data.items() if isinstance(data, dict) else enumerate(data)
    for key, part in parts:
        yield (*path, key)
        if isinstance(part, dict | list):
            yield from value_paths(part, (*path, key))


@st.composite
def mutated_documents(draw, original):
    """`original` with one value, at any depth, replaced or taken out."""
    holder = data = copy.deepcopy(original)
    *way, last = draw(st.sampled_from(list(value_paths(data))))
    for key in way:
        holder = holder[key]
    if draw(st.integers(0, 4)):
        holder[last] = draw(values)
    else:
        del holder[last]
    return data
