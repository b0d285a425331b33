from tests.support.text_tasks import no_task_variables, tiny_datasets  # noqa: F401
