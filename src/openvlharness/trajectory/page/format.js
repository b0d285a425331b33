// Formatting of statuses, step titles, durations, numbers and JSON for display.

const STATUSES = {
  answered: { name: "Answer", tone: "good" },
  limit: { name: "Best answer within the limit", tone: "warn" },
  no_answer: { name: "No answer", tone: "warn" },
  rejected: { name: "The request was rejected", tone: "bad" },
  unavailable: { name: "A service was unavailable", tone: "bad" },
};

const BASES = {
  measured: { name: "Measured", tone: "good", meaning: "A tool or code computed it." },
  quoted: { name: "Quoted", tone: "good", meaning: "It is in the source, word for word." },
  not_found: { name: "Not found", tone: "idle", meaning: "All the input was searched." },
  unchecked: { name: "Unchecked", tone: "idle", meaning: "No tool has confirmed this answer." },
};

const STRATEGY_DESCRIPTIONS = new Map([
  ["tools", "The model chose the tools."],
  ["guided", "The tools were chosen from the question. Code or the model read their evidence."],
  ["direct", "The model answered with no tools."],
  ["code", "The model worked by writing code."],
]);

function formatToolTitle({ name, arguments: { query, purpose } }) {
  const quotedQuery = typeof query === "string" && query.trim() && `“${truncate(query, 60)}”`;
  switch (name) {
    case "Visual_Grounding_Tool":
      return `Find ${quotedQuery || "objects"}`;
    case "Zoom_In_Tool":
      return "Zoom in";
    case "OCR_Tool":
      return "Read the text";
    case "Python_Coding_Agent_Tool":
      return "Compute with code";
    case "Run_Cell":
      return typeof purpose === "string" && purpose.trim() ? truncate(purpose, 90) : "Run code";
    default:
      if (name.includes(".")) return name; // a function called from a code cell
      return toSentenceCase(name.replace(/_tool$/i, "")) + (quotedQuery ? `: ${quotedQuery}` : "");
  }
}

function formatModelTitle(role, reply) {
  if (role === "router") return "Choose the tools";
  if (role === "next_speaker") return "Choose who speaks next";
  const subject = role === "solver" ? "The model" : `The ${role}`;
  if (!reply) return `${subject} is asked`;
  if (reply.error) return `${subject} could not reply`;
  if (reply.calls.length === 1) return `${subject} asks for a tool`;
  return reply.calls.length
    ? `${subject} asks for ${reply.calls.length} tools`
    : `${subject} replies`;
}

/** Splits a reply into its reasoning (the field and any `<thinking>` tags) and its content. */
function splitReasoning(reply) {
  const thoughts = [reply.reasoning];
  const content = reply.text.replace(
    /<thinking>([^]*?)(?:<\/thinking>|(?=<answer>)|$)/gi,
    (_, thought) => {
      thoughts.push(thought.trim());
      return "";
    },
  );
  return {
    reasoning: compact(thoughts).join("\n\n"),
    content: content.replace(/<\/?answer>/gi, "").trim(),
  };
}

/** Converts an identifier such as `no_answer` to "No answer". Acronyms keep their case. */
function toSentenceCase(identifier) {
  const words = identifier.split(/[_\s-]+/).map((word) => {
    return word === word.toUpperCase() ? word : word[0].toLowerCase() + word.slice(1);
  });
  return (
    words
      .join(" ")
      .trim()
      .replace(/^./, (first) => first.toUpperCase()) || "Tool"
  );
}

/** Collapses whitespace, and cuts the text to `limit` characters with an ellipsis. */
function truncate(text, limit) {
  const characters = [...text.trim().replace(/\s+/g, " ")];
  return characters.length > limit
    ? `${characters.slice(0, limit - 1).join("")}…`
    : characters.join("");
}

function formatDuration(seconds) {
  if (seconds < 0.9995) return `${Math.max(1, Math.round(seconds * 1000))} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const rounded = Math.round(seconds);
  return `${Math.floor(rounded / 60)} min ${rounded % 60} s`;
}

/** Formats a position in a video. */
function formatTimestamp(seconds) {
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const rounded = Math.round(seconds);
  return `${Math.floor(rounded / 60)}:${String(rounded % 60).padStart(2, "0")}`;
}

function formatMegabytes(bytes) {
  return `${formatNumber(Math.ceil(bytes / 2 ** 20))} MB`;
}

function formatNumber(number) {
  return number.toLocaleString("en");
}

function pluralize(number, noun) {
  return `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;
}

function formatFileName(image) {
  return image.name.split(/[/\\]/).findLast(Boolean) ?? "image";
}

/** Formats a value as JSON: on one line if it is short, otherwise indented. */
function formatJson(value, indent = "") {
  if (value === null || typeof value !== "object" || JSON.isRawJSON?.(value)) {
    return JSON.stringify(value);
  }
  const isArray = Array.isArray(value);
  const [open, close] = isArray ? "[]" : "{}";
  const items = Object.entries(value).map(([key, item]) => {
    return (isArray ? "" : `${JSON.stringify(key)}: `) + formatJson(item, `${indent}  `);
  });
  const line = open + items.join(", ") + close;
  if (line.length + indent.length <= 52 && !line.includes("\n")) return line;
  return `${open}\n${items.map((item) => `${indent}  ${item}`).join(",\n")}\n${indent}${close}`;
}
