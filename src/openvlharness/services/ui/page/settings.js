// Solver settings: pickers for the model, strategy, tools and team. `menu` lists the options that
// the server offers.

const STRATEGY_CHOICES = [
  [null, "Automatic", "The best that the model can follow"],
  ["tools", "Tools", "The model calls the tools"],
  ["guided", "Guided", "Tools are picked for it, and it reads the evidence"],
  ["code", "Code", "It writes Python cells; suits video and 3D"],
  ["direct", "Direct", "No tools: the model alone"],
];
const TEAM_CHOICES = [
  ["none", "No team", "One agent"],
  ["independent", "Vote", "Members answer separately, and vote"],
  ["sequential", "Stages", "Each member builds on the last"],
  ["centralized", "Manager", "One member gives out the work"],
  ["decentralized", "Debate", "Members read each other, answer again, and vote"],
];
const MESSAGE_FORMATS = [
  ["freeform", "Plain text"],
  ["semi_structured", "Tagged sections"],
  ["structured_soft", "JSON"],
];

/** The row of pickers in the composer. `choice` holds the current selection. */
class SolverSettings {
  node = h("div.settings", { role: "group", "aria-label": "Solver" });
  choice;
  #menu;
  #labelUpdaters;
  #storageKey;
  #isForChat = false;

  constructor(menu) {
    this.setMenu(menu);
    document.addEventListener("pointerdown", ({ target }) => this.#closeAllBut(target));
    document.addEventListener("focusin", ({ target }) => {
      if (target.id !== "view") this.#closeAllBut(target); // a click on a label focuses #view
    });
  }

  /**
   * Sets the available options. The choice survives a reload, unless the server was restarted with
   * different options.
   */
  setMenu(menu) {
    if (JSON.stringify(menu) === JSON.stringify(this.#menu)) return;
    this.#menu = menu;
    this.#storageKey = `ovl-choice ${JSON.stringify([menu.initial, menu.server])}`;
    this.#setChoice(this.storedChoice);
  }

  /** The choice for new questions. */
  get storedChoice() {
    return JSON.parse(sessionStorage.getItem(this.#storageKey)) ?? this.#menu.initial;
  }

  /** Shows one chat's settings, whose changes stay in that chat, or without any the stored ones. */
  showChatChoice(choice) {
    this.#isForChat = Boolean(choice);
    this.#setChoice(choice ?? this.storedChoice);
  }

  #setChoice(choice) {
    this.choice = { ...choice };
    this.#labelUpdaters = [];
    const findLabel = (choices, value) =>
      choices.find(([candidate]) => candidate === value)?.[1] ?? toSentenceCase(value);
    const strategies = STRATEGY_CHOICES.filter(([value]) => value || this.#menu.automatic);
    this.node.replaceChildren(
      this.#renderPicker("Model", this.#renderModelPanel(), ({ model }) => {
        return shortenModelName(model || this.#menu.initial.model) || "Default";
      }),
      this.#renderPicker("Strategy", this.#renderRadios("strategy", strategies), ({ strategy }) => {
        return findLabel(STRATEGY_CHOICES, strategy);
      }),
      this.#renderPicker("Tools", this.#renderToolPanel(), ({ tools, strategy }) => {
        return strategy === "direct" || !tools.length ? "None" : `${tools.length}`;
      }),
      this.#renderPicker("Team", this.#renderTeamPanel(), ({ topology }) => {
        return topology === "none" ? "None" : findLabel(TEAM_CHOICES, topology);
      }),
    );
    this.#set({});
  }

  #set(changes) {
    Object.assign(this.choice, changes);
    if (!this.#isForChat) sessionStorage.setItem(this.#storageKey, JSON.stringify(this.choice));
    for (const updateLabel of this.#labelUpdaters) updateLabel();
    this.node.querySelector(".team-options").disabled = this.choice.topology === "none";
  }

  #closeAllBut(target) {
    for (const picker of this.node.children) if (!picker.contains(target)) picker.open = false;
  }

  #renderPicker(name, content, label) {
    const value = h("bdi");
    this.#labelUpdaters.push(() => (value.textContent = label(this.choice)));
    const summary = h("summary", h("span", name), value, renderIcon("down"));
    const keydown = (event) => {
      const done =
        event.key === "Escape" || (event.key === "Enter" && event.target.matches("input"));
      if (!done) return;
      event.preventDefault();
      picker.open = false;
      summary.focus();
    };
    const panel = h("fieldset.panel", { "aria-label": name }, content);
    const toggle = () => picker.open && panel.scrollIntoView({ block: "nearest" });
    const picker = h("details.picker", { keydown, toggle }, summary, panel);
    return picker;
  }

  #renderChoiceRow(input, name, description) {
    return h(
      "label.choice-row",
      h("input", input),
      h("span", name),
      description && h("span.muted", description),
    );
  }

  #renderRadios(field, choices) {
    return choices.map(([value, name, description]) => {
      const checked = this.choice[field] === value ? "" : null;
      const change = () => this.#set({ [field]: value });
      return this.#renderChoiceRow(
        { type: "radio", name: field, checked, change },
        name,
        description,
      );
    });
  }

  #renderToolPanel() {
    const renderGroup = (name, isLocal) => {
      const tools = this.#menu.tools.filter((tool) => tool.local === isLocal);
      return h("div", h("p.label", name), tools.map(this.#renderToolCheckbox, this));
    };
    return h(
      "div.tool-groups",
      renderGroup("On this machine", true),
      renderGroup("On the web", false),
    );
  }

  #renderToolCheckbox({ key, problem }) {
    const [, name, description] = TOOLS.get(key) ?? [null, key, "A plug-in"];
    const change = ({ target }) => {
      const others = this.choice.tools.filter((tool) => tool !== key);
      this.#set({ tools: (target.checked ? [...others, key] : others).sort() });
    };
    const checked = this.choice.tools.includes(key) ? "" : null;
    const input = { type: "checkbox", checked, change, disabled: problem && !checked ? "" : null };
    return this.#renderChoiceRow(input, name, problem ?? description);
  }

  #renderModelPanel() {
    const { initial, models, server } = this.#menu;
    const input = h("input.field", {
      value: this.choice.model,
      placeholder: initial.model || "The default for this machine",
      list: "models",
      spellcheck: "false",
      autocomplete: "off",
      input: () => this.#set({ model: input.value.trim() }),
    });
    const modelHelp =
      "A hub model, a folder, or a hosted one such as openai/gpt-5.5 or ollama/NAME. ";
    const serverHelp = [
      "For a server of your own, start ovl ui with ",
      h("code", "--base-url"),
      ".",
    ];
    return [
      h("label.field-label", "Model name", input),
      h(
        "datalist",
        { id: "models" },
        models.map((value) => h("option", { value })),
      ),
      h("p.muted", server ? `A name that ${server} serves.` : [modelHelp, serverHelp]),
    ];
  }

  #renderTeamPanel() {
    const { team_size: size, communication } = this.choice;
    const members = h("input.field", {
      type: "number",
      min: 1,
      value: size,
      placeholder: 4,
      input: () => this.#set({ team_size: members.valueAsNumber || null }),
    });
    const formats = h(
      "select.field",
      { change: () => this.#set({ communication: formats.value }) },
      MESSAGE_FORMATS.map(([value, name]) => renderOption(value, name, communication)),
    );
    return [
      this.#renderRadios("topology", TEAM_CHOICES),
      h(
        "fieldset.team-options",
        h("label.field-label", "Members", members),
        h("label.field-label", "Messages", formats),
      ),
    ];
  }
}
