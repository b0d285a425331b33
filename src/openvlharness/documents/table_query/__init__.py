"""Answers questions from printed tables and from the tables of charts.

A question is split into `tokens`, among them its `mentions` of rows and columns, and `rewrites`
adds what it implies. `questions` and `grammar` parse those into a typed query, `evaluation` runs
it, and `answers` words the result.
"""

from openvlharness.documents.table_query.answers import answer_from_tables
from openvlharness.documents.table_query.continuations import continuation_pages

__all__ = ["answer_from_tables", "continuation_pages"]
