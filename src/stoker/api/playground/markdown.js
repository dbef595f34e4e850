// A reply as Markdown. Raw HTML stays text, an image becomes a link, and a link must be to the web
// or to mail. So what a model writes runs nothing and loads nothing.

const markdown = markdownit({html: false, breaks: true, linkify: true});
const {escapeHtml} = markdown.utils;
const {rules} = markdown.renderer;

// A line such as "[1]: see" would define a link and vanish from the reply.
markdown.disable("reference");
// File names such as setup.py look like domains.
markdown.linkify.set({fuzzyLink: false});
markdown.validateLink = url => /^(https?:\/\/|mailto:)/i.test(url);

const LINK_ATTRIBUTES = 'target="_blank" rel="noopener noreferrer"';

rules.link_open = (tokens, index, options, env, renderer) =>
  `<a${renderer.renderAttrs(tokens[index])} ${LINK_ATTRIBUTES}>`;

rules.image = (tokens, index) => {
  const url = tokens[index].attrGet("src");
  return `<a href="${escapeHtml(url)}" ${LINK_ATTRIBUTES}>Image: ${escapeHtml(tokens[index].content || url)}</a>`;
};

// All that follows the opening backticks is shown, since models also put code or prose there.
rules.fence = rules.code_block = (tokens, index) => {
  const {info, content} = tokens[index];
  return `<div class="code"><div class="bar"><span>${escapeHtml(info.trim())}</span>` +
    '<button type="button" class="copy">Copy</button></div>' +
    `<pre><code>${escapeHtml(content.replace(/\n$/, ""))}</code></pre></div>`;
};

// The page's policy forbids the style attribute with which the library aligns a column.
rules.th_open = rules.td_open = (tokens, index) => {
  const alignment = tokens[index].attrGet("style")?.replace("text-align:", "") ?? "left";
  return `<${tokens[index].tag} class="${alignment}">`;
};

// CommonMark sees no fence that is four or more columns deeper than the text around it, but models
// write such fences. This rule moves one to the left, for the library's own rules to read.
markdown.block.ruler.before("table", "outdent_fence", (state, firstLine, endLine) => {
  const text = line => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]);
  const otherBlocks = markdown.block.ruler.getRules("paragraph");
  for (let line = firstLine; line < endLine && !state.isEmpty(line); line++) {
    const excess = state.sCount[line] - state.blkIndent;
    const fence = excess >= 4 && text(line).match(/^(`{3,})[^`]*$/)?.[1];
    if (fence) {
      for (let inner = line; inner < endLine; inner++) {
        outdent(state, inner, excess);
        if (inner > line && text(inner).trimEnd() === fence) break;
      }
      break;
    }
    if (excess < 0 || otherBlocks.some(begins => begins(state, line, endLine, true))) break;
  }
  return false;
});

// Takes up to this many columns of white space off a line of the parser's state.
function outdent(state, line, columns) {
  const goal = Math.max(state.blkIndent, state.sCount[line] - columns);
  while (state.sCount[line] > goal && /[ \t]/.test(state.src[state.bMarks[line]])) {
    state.sCount[line] = Math.max(goal, state.sCount[line] - (state.src[state.bMarks[line]] === "\t" ? 4 : 1));
    state.bMarks[line]++;
    state.tShift[line]--;
  }
}

// Blocks that have not changed stay in place, so that they can be selected while the rest streams.
function showMarkdown(box, text) {
  const blocks = [...element("template", {innerHTML: markdown.render(text)}).content.children];
  blocks.forEach((block, index) => {
    const old = box.children[index];
    if (!old) box.append(block);
    else if (!old.isEqualNode(block)) old.replaceWith(block);
  });
  while (box.children.length > blocks.length) box.lastElementChild.remove();
}
