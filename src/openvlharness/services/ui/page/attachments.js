// The files of the question that is being written. Each is sent at once, so a bad one shows early.

class Attachments {
  node = h("div.attachments");
  #items = [];
  #queue = Promise.resolve();
  #limit;
  #complain;
  #refused = [];

  constructor(limit, complain) {
    this.#limit = limit;
    this.#complain = (message) => {
      if (!this.#refused.includes(message)) this.#refused.push(message);
      complain(this.#refused.join("\n"));
    };
  }

  add(files) {
    this.#refused = [];
    for (const file of files) {
      if (file.size > this.#limit) {
        const limit = `this page takes up to ${megabytes(this.#limit)}`;
        this.#complain(`${file.name} is ${megabytes(file.size)}, and ${limit}. Use ovl ask.`);
        continue;
      }
      const item = { file, node: h("div.attachment") };
      this.#items.push(item);
      this.#send(item);
    }
    this.#draw();
  }

  clear() {
    this.#items = [];
    this.#draw();
  }

  /** The server's names for them. With `again`, it has forgotten them, and gets them anew. */
  async ids({ again = false } = {}) {
    const wanted = [...this.#items];
    this.#refused = [];
    await this.#queue;
    for (const item of this.#items) if (again || !item.upload) this.#send(item);
    await this.#queue;
    const failed = wanted.find((item) => item.error);
    if (failed) throw failed.error;
    return this.#items.map((item) => item.upload.id);
  }

  /** One at a time, since the server holds only so much at once. */
  #send(item) {
    Object.assign(item, { upload: null, error: null });
    this.#drawItem(item);
    this.#queue = this.#queue.then(async () => {
      if (!this.#items.includes(item)) return;
      try {
        await item.file.slice(0, 1).arrayBuffer(); // a folder, or a file that has gone
        item.upload = await toServer("uploads", item.file, { name: item.file.name });
      } catch (error) {
        const unread = `${item.file.name} cannot be read. Choose files, not folders.`;
        item.error = error instanceof ServerError ? error : new ServerError(unread, 400);
        if (item.error.status) this.#remove(item);
        this.#complain(item.error.message);
      }
      this.#drawItem(item);
    });
  }

  #remove(item) {
    this.#items = this.#items.filter((other) => other !== item);
    this.#draw();
  }

  #draw() {
    setChildren(
      this.node,
      this.#items.map((item) => item.node),
    );
  }

  #drawItem(item) {
    const { file, upload, error } = item;
    const cover = upload && serverUrl(`api/uploads/${upload.id}`, { size: "small" });
    setChildren(
      item.node,
      cover ? smallPicture(cover) : h("span.cover", icon("picture")),
      h(
        "p",
        h("bdi", { title: file.name }, file.name),
        h("span.quiet", upload?.detail ?? (error ? "Not sent yet" : "Sending…")),
      ),
      iconButton("cross", `Remove ${file.name}`, { click: () => this.#remove(item) }),
    );
  }
}
