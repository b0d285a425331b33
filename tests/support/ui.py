"""The web UI's server, run in this process with a scripted model."""

import json
from contextlib import AsyncExitStack
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from axe_playwright_python.sync_playwright import Axe

from openvlharness.config.load import ConfigOverrides
from openvlharness.services.access import ListenAddress
from openvlharness.services.serving import listen
from openvlharness.services.ui.app import create_ui_app
from openvlharness.services.ui.solvers import SolverFactory
from tests.support.images import SquareFinder, draw_red_blue_halves, file_bytes

TOKEN = "sesame"
MARKUP = "<img src=x id=x onerror=alert()>&amp;"
SERIOUS_FAULTS = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(({impact}) => ["serious", "critical"].includes(impact))
    .map(({id, nodes}) => [id, nodes[0].html, nodes[0].failureSummary])"""


class Ui:
    """It can be stopped, and started again on the same port."""

    def __init__(
        self, runtime, model_url, work_dir, backends=None, tools=None, profile=None, **settings
    ):
        self._entry = {"retry": 0} | ({"profile": profile} if profile else {})
        self._runtime, self._work_dir, self._settings = runtime, work_dir, settings
        self._model_url, self._backends = (
            model_url,
            {"grounding": SquareFinder(), **(backends or {})},
        )
        self._tools = tools or [*self._backends, "zoom"]
        self._stack, self.port = AsyncExitStack(), 0

    def start(self, model="scripted"):
        """With no model, the default local one answers."""
        url = model and self._model_url
        options = ConfigOverrides(model=model, base_url=url, tools=self._tools)
        config = {"services": {"models": {"main": self._entry}}} if model else None
        choices = SolverFactory(config, options, self._runtime, self._backends)
        app = create_ui_app(choices, self._work_dir, **self._settings)
        listening = listen(app, ListenAddress(port=self.port, token=TOKEN, for_browser=True))
        self.url = self._runtime.run(self._stack.enter_async_context(listening))
        self.port, self.choice = int(self.url.rpartition(":")[2]), choices.initial.model_dump()
        return self

    def stop(self):
        self._runtime.run(self._stack.aclose())

    def call(self, path, body=None, headers=None):
        """The status, and the body as JSON if it is that."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            reply = build_opener(ProxyHandler({})).open(
                Request(self.url + path, data, headers or {})
            )
        except HTTPError as error:
            reply = error
        with reply:
            is_json = reply.headers.get_content_type() == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read()

    def ask(self, text, chat=None, uploads=(), **changes):
        """The chat, once the question has ended."""
        posed = {"text": text, "chat": chat, "uploads": uploads, "choice": self.choice | changes}
        status, reply = self.call("/api/questions", posed)
        assert status == 200, reply
        state = self.call(path := f"/api/chats/{reply['chat']}")[1]
        while state["sides"][0]["running"]:
            state = self.call(f"{path}?revision={state['revision']}")[1]
        return state | reply


def attach(page, data=None, name="scene.png"):
    file = {"name": name, "mimeType": "", "buffer": data or file_bytes(draw_red_blue_halves())}
    page.locator("input[type=file]").set_input_files(file)


def ask(page, text):
    page.get_by_role("textbox", name="Question").fill(text)
    page.keyboard.press("Enter")


def assert_accessible(page):
    """In light colours on a wide screen, and in dark ones on a phone, where it must fit too."""
    for scheme, width in (("dark", 360), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 900})
        if not page.evaluate("'axe' in window"):
            page.evaluate(Axe().axe_script)
        assert page.evaluate(SERIOUS_FAULTS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
