// Composer: the form in which a question is written and files are attached.

const MAX_STORED_DRAFT_CHARS = 100_000;

let composerPromise = null;

/** Returns the composer. It is a singleton, so that uploads go on during navigation. */
async function getComposer() {
  composerPromise ??= apiGet("menu").then((menu) => new Composer(menu));
  return composerPromise;
}

/** The form of a question. Each chat has a draft of its own, and so has the home view. */
class Composer {
  #problem = new ErrorMessage();
  showError = this.#problem.show;
  #textarea = h("textarea", { rows: 1, dir: "auto", "aria-label": "Question" });
  #compareCheckbox = h("input", { type: "checkbox" });
  #askButton = renderButton(".primary", "up", "Ask", { type: "submit" });
  #stopButton = renderButton(".primary.stop", "stop", "Stop", { hidden: "" });
  #picker = renderFilePicker("images, a PDF, a video or a sound file", (f) => this.attach(f));
  #fileRow = h("div.files");
  #fileLists = new RenderCache();
  #settings;
  #chat = null;

  constructor(menu) {
    this.uploadLimit = menu.upload_limit;
    this.#settings = new SolverSettings(menu);
    this.node = this.#renderForm();
    this.#textarea.addEventListener("input", () => this.setText(this.#textarea.value));
    this.#textarea.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#submit();
    });
    this.#stopButton.addEventListener("click", () => {
      apiPost(`chats/${this.#chat.id}/stop`, {}).catch((error) => this.showError(error.message));
    });
    addEventListener("resize", () => this.#autoResize());
    // The server may have been restarted with different options in the meantime.
    for (const type of ["focus", "reconnect"]) {
      addEventListener(type, async () => this.#settings.setMenu(await apiGet("menu")));
    }
  }

  /**
   * Binds the composer to a chat and returns its element. `chat` has an `id`, a `choice`, and an
   * `onAsked()` callback for follow-ups. Null starts a new chat.
   */
  bindToChat(chat) {
    this.#chat = chat;
    this.#settings.showChatChoice(chat?.choice);
    this.#textarea.value = localStorage.getItem(this.#draftKey) ?? "";
    setChildren(this.#fileRow, this.#files.node, this.#picker.dropzone);
    this.node.classList.toggle("docked", Boolean(chat));
    this.#textarea.placeholder = chat ? "Ask a follow-up" : "What do you want to know?";
    this.running = false;
    this.showError("");
    return this.node;
  }

  /** The solver settings for new questions. */
  get defaultChoice() {
    return this.#settings.storedChoice;
  }

  get #draftKey() {
    return `ovl-draft ${this.#chat?.id ?? "new"}`;
  }

  get #files() {
    const key = `${this.#draftKey} files`;
    const create = () => new AttachmentList(key, this.uploadLimit, this.showError);
    return this.#fileLists.get(key, true, create);
  }

  set running(active) {
    const hadFocus = [this.#askButton, this.#stopButton].includes(document.activeElement);
    if (this.#askButton.hidden && !active) this.showError("");
    [this.#askButton.hidden, this.#stopButton.hidden] = [active, !active];
    if (hadFocus) this.focus();
  }

  get #isEmpty() {
    return !this.#textarea.value.trim();
  }

  focus() {
    this.#textarea.focus({ preventScroll: true });
    this.#autoResize();
  }

  setText(text) {
    if (this.#textarea.value !== text) this.#textarea.value = text;
    storeLocally(this.#draftKey, text.slice(0, MAX_STORED_DRAFT_CHARS));
    this.#autoResize();
  }

  /** Puts an unanswered question back into the draft, where its files can be seen and removed. */
  restoreQuestion({ text, files }) {
    if (this.#isEmpty) this.setText(text);
    if (this.#files.isEmpty) this.#files.restore(files); // else they would join the user's new ones
  }

  attach(files) {
    this.#files.add(files);
    this.focus();
  }

  /** Asks a question in a new chat, and leaves the draft as it is. */
  async askInNewChat(text, getUploadIds, compare = this.#compareCheckbox.checked) {
    await sendForm(this.node, this.#problem, async () => {
      const question = { text, choice: this.#settings.choice, compare };
      const { chat } = await apiPost("questions", { ...question, uploads: await getUploadIds() });
      location.hash = routeUrl("chat", { id: chat });
    });
  }

  #renderForm() {
    const settingsButton = renderIconButton("sliders", "Solver settings", {
      "aria-expanded": "false",
      click: () =>
        settingsButton.setAttribute("aria-expanded", this.node.classList.toggle("settings-open")),
    });
    const submit = (event) => {
      event.preventDefault();
      this.#submit();
    };
    const click = () => this.#picker.input.click();
    return h(
      "form.composer",
      { submit, novalidate: "", "aria-label": "Ask" },
      this.#picker.input,
      this.#problem.node,
      this.#fileRow,
      h(
        "div.input-row",
        h("span.docked-only", renderIconButton("plus", "Add files", { click })),
        this.#textarea,
        h("span.docked-only", settingsButton),
        this.#askButton,
        this.#stopButton,
      ),
      h(
        "div.options",
        this.#settings.node,
        h("label.compare", this.#compareCheckbox, "Compare without tools"),
      ),
    );
  }

  #autoResize() {
    this.#textarea.style.height = "";
    if (this.#textarea.value) this.#textarea.style.height = `${this.#textarea.scrollHeight}px`;
  }

  /** Submits the question. The draft is cleared only after the server has accepted it. */
  async #submit() {
    if (this.#askButton.hidden) return this.showError("Wait for this answer, or press Stop.");
    if (this.#isEmpty) {
      this.showError("Type a question first.");
      return this.focus();
    }
    const [chat, text, files, key] = [this.#chat, this.#textarea.value, this.#files, this.#draftKey];
    const question = { text, choice: this.#settings.choice, chat: chat?.id };
    const compare = this.#compareCheckbox.checked;
    await sendForm(this.node, this.#problem, async () => {
      const uploads = await files.getUploadIds();
      const reply = await apiPost("questions", { ...question, uploads, compare });
      if (key !== this.#draftKey) storeLocally(key, "");
      else if (this.#textarea.value === text) this.setText("");
      files.removeUploads(uploads);
      if (chat) chat.onAsked();
      else location.hash = routeUrl("chat", { id: reply.chat });
    });
  }
}
