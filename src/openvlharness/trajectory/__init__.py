"""The trajectory: a question's event log, with its JSON format and HTML report."""
