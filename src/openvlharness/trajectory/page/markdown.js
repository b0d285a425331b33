// Markdown in a model's answer, rendered to elements. HTML in it stays text, and no image is loaded.

const LIST_ITEM = /^\s*(?:[-*+•]|(\d{1,9})[.)])\s+(.*)$/;
const TABLE_RULE = /^\s*\|?(?:\s*:?-+:?\s*\|)+(?:\s*:?-+:?)?\s*$/;
// Emphasis needs a word boundary outside it, so that 2*3*4 stays as it is.
const INLINE_MARKUP = new RegExp(
  [
    /`(?<code>[^`\n]+)`/,
    /(?<![\w*])\*\*(?<strong>[^*\s](?:[^*\n]*[^*\s])?)\*\*(?![\w*])/,
    /(?<![\w*])\*(?<em>[^*\s](?:[^*\n]*[^*\s])?)\*(?![\w*])/,
    /(?<!!)\[(?<label>[^[\]\n]+)\]\((?<href>https?:\/\/[^\s()]+)\)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

/** Renders paragraphs, headings, lists, tables and fenced code. */
function renderMarkdown(text) {
  const [lines, blocks] = [text.split(/\r?\n/), []];
  const takeWhile = (belongs) => {
    const end = lines.findIndex((line, index) => !belongs(line, index));
    return lines.splice(0, end < 0 ? lines.length : end);
  };
  const isFence = (line) => line.trimStart().startsWith("```");
  const isHeading = (line) => /^#{1,6} /.test(line);
  const startsTable = (index) => lines[index].includes("|") && TABLE_RULE.test(lines[index + 1] ?? "");
  while (lines.length) {
    if (!lines[0].trim()) {
      lines.shift();
    } else if (isFence(lines[0])) {
      lines.shift();
      blocks.push(renderTextBlock(takeWhile((line) => !isFence(line)).join("\n")));
      lines.shift();
    } else if (isHeading(lines[0])) {
      blocks.push(h("p", h("strong", renderInlineMarkup(lines.shift().replace(/^#+ /, "")))));
    } else if (startsTable(0)) {
      blocks.push(renderMarkdownTable(takeWhile((line) => line.includes("|"))));
    } else if (LIST_ITEM.test(lines[0])) {
      const items = takeWhile((line) => LIST_ITEM.test(line)).map((line) => line.match(LIST_ITEM));
      const renderItem = ([, value, item]) => h("li", { value }, renderInlineMarkup(item));
      blocks.push(h(items[0][1] ? "ol" : "ul", items.map(renderItem)));
    } else {
      const isProse = (line, index) =>
        line.trim() && !(isFence(line) || isHeading(line) || LIST_ITEM.test(line) || startsTable(index));
      blocks.push(h("p.prose", renderInlineMarkup(takeWhile(isProse).join("\n"))));
    }
  }
  return h("div.markdown", { dir: "auto" }, blocks);
}

function renderMarkdownTable([head, , ...rows]) {
  const renderRow = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    const renderCell = (cell) => h(tag, renderInlineMarkup(cell.trim().replaceAll("\\|", "|")));
    return h("tr", cells.map(renderCell));
  };
  const body = rows.map((line) => renderRow("td", line));
  return h("table", h("thead", renderRow("th", head)), h("tbody", body));
}

function renderInlineMarkup(text) {
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(INLINE_MARKUP)) {
    const { label, href, ...styles } = match.groups;
    const [tag, content] = Object.entries(styles).find(([, each]) => each) ?? [];
    const link = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
    parts.push(text.slice(end, match.index), href ? h("a.link", link, label) : h(tag, content));
    end = match.index + match[0].length;
  }
  return [parts, text.slice(end)];
}
