// Composer: the form in which a question is written and files are attached.

/**
 * Files attached to the draft question. Each uploads immediately, so a bad file is reported early.
 */
class AttachmentList {
  node = h("div.attachments");
  #items = [];
  #queue = Promise.resolve();
  #maxBytes;
  #reportError;
  #errors = [];

  constructor(maxBytes, onError) {
    this.#maxBytes = maxBytes;
    this.#reportError = (message) => {
      if (!this.#errors.includes(message)) this.#errors.push(message);
      onError(this.#errors.join("\n"));
    };
  }

  add(files) {
    this.#errors = [];
    for (const file of files) {
      if (file.size > this.#maxBytes) {
        const limit = `this page takes up to ${formatMegabytes(this.#maxBytes)}`;
        this.#reportError(
          `${file.name} is ${formatMegabytes(file.size)}, and ${limit}. Use ovl ask.`,
        );
        continue;
      }
      const item = { file, node: h("div.attachment") };
      this.#items.push(item);
      this.#upload(item);
    }
    this.#render();
  }

  clear() {
    this.#items = [];
    this.#render();
  }

  /**
   * Waits for the uploads and returns their ids. With `reupload`, sends all files again, for when
   * the server no longer has them.
   */
  async getUploadIds({ reupload = false } = {}) {
    const wanted = [...this.#items];
    this.#errors = [];
    await this.#queue;
    for (const item of this.#items) if (reupload || !item.upload) this.#upload(item);
    await this.#queue;
    const failed = wanted.find((item) => item.error);
    if (failed) throw failed.error;
    return this.#items.map((item) => item.upload.id);
  }

  /** Queues an upload. Uploads are sequential, because the server limits how much it buffers. */
  #upload(item) {
    Object.assign(item, { upload: null, error: null });
    this.#renderItem(item);
    this.#queue = this.#queue.then(async () => {
      if (!this.#items.includes(item)) return;
      try {
        await item.file.slice(0, 1).arrayBuffer(); // throws for a directory or a deleted file
        item.upload = await apiPost("uploads", item.file, { name: item.file.name });
      } catch (error) {
        const message = `${item.file.name} cannot be read. Choose files, not folders.`;
        item.error = error instanceof ServerError ? error : new ServerError(message, 400);
        if (item.error.status) this.#remove(item);
        this.#reportError(item.error.message);
      }
      this.#renderItem(item);
    });
  }

  #remove(item) {
    this.#items = this.#items.filter((other) => other !== item);
    this.#render();
  }

  #render() {
    setChildren(
      this.node,
      this.#items.map((item) => item.node),
    );
  }

  #renderItem(item) {
    const { file, upload, error } = item;
    const previewUrl = upload && serverUrl(`api/uploads/${upload.id}`, { size: "small" });
    setChildren(
      item.node,
      previewUrl ? renderPreview(previewUrl) : h("span.preview", renderIcon("image")),
      h(
        "p",
        h("bdi", { title: file.name }, file.name),
        h("span.muted", upload?.detail ?? (error ? "Not sent yet" : "Sending…")),
      ),
      renderIconButton("cross", `Remove ${file.name}`, { click: () => this.#remove(item) }),
    );
  }
}

const DRAFT_STORAGE_KEY = "ovl-draft";

let composerPromise = null;

/** Returns the composer. It is a singleton, so that a draft survives navigation. */
async function getComposer() {
  composerPromise ??= apiGet("menu").then((menu) => new Composer(menu));
  return composerPromise;
}

class Composer {
  #errorMessage = h("p.error-message", { role: "alert", hidden: "" });
  #textarea = h("textarea", { rows: 1, dir: "auto", "aria-label": "Question" });
  #compareCheckbox = h("input", { type: "checkbox" });
  #askButton = renderButton(".primary", "up", "Ask", { type: "submit" });
  #stopButton = renderButton(".primary.stop", "stop", "Stop", { hidden: "" });
  #settings;
  #files;
  #chat = null;
  #sending = false;

  constructor(menu) {
    this.#settings = new SolverSettings(menu);
    this.#files = new AttachmentList(menu.upload_limit, (message) => this.showError(message));
    this.node = this.#renderForm();
    this.#textarea.value = sessionStorage.getItem(DRAFT_STORAGE_KEY) ?? "";
    this.#textarea.addEventListener("input", () => this.setText(this.#textarea.value));
    this.#textarea.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#submit();
    });
    this.#stopButton.addEventListener("click", () => {
      apiPost(`chats/${this.#chat.id}/stop`, {}).catch((error) => this.showError(error.message));
    });
    this.#listenForDropAndPaste();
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
    if (chat) this.#settings.setChoice(chat.choice);
    this.node.classList.toggle("docked", Boolean(chat));
    this.#textarea.placeholder = chat ? "Ask a follow-up" : "What do you want to know?";
    this.running = false;
    this.showError("");
    return this.node;
  }

  set running(active) {
    const hadFocus = [this.#askButton, this.#stopButton].includes(document.activeElement);
    [this.#askButton.hidden, this.#stopButton.hidden] = [active, !active];
    if (hadFocus) this.focus();
  }

  get isEmpty() {
    return !this.#textarea.value.trim();
  }

  focus() {
    this.#textarea.focus({ preventScroll: true });
    this.#autoResize();
  }

  setText(text) {
    if (this.#textarea.value !== text) this.#textarea.value = text;
    sessionStorage.setItem(DRAFT_STORAGE_KEY, text.slice(0, 100_000));
    this.#autoResize();
  }

  showError(message) {
    this.#errorMessage.textContent = message;
    this.#errorMessage.hidden = !message;
  }

  /** Replaces the draft with one file and a question, and submits it. */
  askAboutFile(file, text) {
    this.#files.clear();
    this.#files.add([file]);
    this.setText(text);
    this.#submit();
  }

  #renderForm() {
    const change = () => {
      this.#attach(fileInput.files);
      fileInput.value = "";
    };
    const accept = "image/*,video/*,.heic,.heif,.avif,.pdf,.mkv";
    const fileInput = h("input", { type: "file", multiple: "", accept, hidden: "", change });
    const click = () => fileInput.click();
    const settingsButton = renderIconButton("sliders", "Solver settings", {
      "aria-expanded": "false",
      click: () =>
        settingsButton.setAttribute("aria-expanded", this.node.classList.toggle("settings-open")),
    });
    const submit = (event) => {
      event.preventDefault();
      this.#submit();
    };
    return h(
      "form.composer",
      { submit, novalidate: "", "aria-label": "Ask" },
      fileInput,
      this.#errorMessage,
      h(
        "div.files",
        this.#files.node,
        h(
          "button.dropzone",
          { type: "button", click },
          renderIcon("image"),
          h("span.first", "Drop, paste or ", h("span.link", "choose"), " images, a PDF or a video"),
          h("span.more", "Add more"),
        ),
      ),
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

  #attach(files) {
    this.showError("");
    this.#files.add([...files]);
    this.focus();
  }

  #listenForDropAndPaste() {
    const hasFiles = (data) => data?.types.includes("Files");
    const setDragging = (active) => this.node.classList.toggle("dragged-over", active);
    document.addEventListener("dragover", (event) => {
      if (!hasFiles(event.dataTransfer)) return;
      event.preventDefault();
      setDragging(true);
    });
    document.addEventListener(
      "dragleave",
      ({ relatedTarget }) => relatedTarget || setDragging(false),
    );
    for (const type of ["drop", "paste"]) {
      document.addEventListener(type, (event) => {
        const data = event.dataTransfer ?? event.clipboardData;
        if (!hasFiles(data)) return;
        // Text copied from an office application also carries an image of itself: paste the text.
        if (type === "paste" && data.types.includes("text/rtf")) return;
        event.preventDefault();
        setDragging(false);
        this.#attach(data.files);
        if (!this.node.isConnected) location.hash = routeUrl("ask");
      });
    }
  }

  /** Submits the question. The draft is cleared only after the server has accepted it. */
  async #submit() {
    if (this.isEmpty) return this.focus();
    if (this.#sending || this.#askButton.hidden) return;
    const [chat, text] = [this.#chat, this.#textarea.value];
    const question = {
      text,
      choice: this.#settings.choice,
      compare: this.#compareCheckbox.checked,
    };
    const send = async (reupload) => {
      const uploads = await this.#files.getUploadIds({ reupload });
      return apiPost("questions", { ...question, uploads, chat: chat?.id });
    };
    this.#sending = true;
    this.node.ariaBusy = "true";
    this.showError("");
    try {
      const reply = await send(false).catch((error) => {
        return error.status === 410 ? send(true) : Promise.reject(error);
      });
      if (this.#textarea.value === text) this.setText("");
      this.#files.clear();
      if (chat) chat.onAsked();
      else location.hash = routeUrl("chat", { id: reply.chat });
    } catch (error) {
      if (!(error instanceof ServerError)) throw error;
      this.showError(error.message);
      if (!error.status) waitForReconnect().then(() => this.showError(""));
    } finally {
      this.#sending = false;
      this.node.ariaBusy = "false";
    }
  }
}
