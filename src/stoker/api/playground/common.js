// What the playground and the API's forms both need.

const $ = id => document.getElementById(id);

// A string among the children becomes a text node, so it is never read as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A browser throws on a header with a character past U+00FF, such as a curly quote. The server
// compares a key's UTF-8 bytes, so those are sent. No key holds a control character, and escaping
// one lets the server refuse it like any other wrong key.
function requestHeaders(key) {
  const headers = {"Content-Type": "application/json"};
  if (key) {
    const bytes = new TextEncoder().encode(key.replace(/[\x00-\x1f\x7f]/g, encodeURIComponent));
    headers.Authorization = `Bearer ${Array.from(bytes, byte => String.fromCharCode(byte)).join("")}`;
  }
  return headers;
}

// Yields each line of a streamed reply as soon as it is whole.
async function* lines(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const whole = (rest + part.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

// Keeps a scrolling box at its end until the reader scrolls back. A box that shrinks, or content
// that grows, moves the end away without being the reader's doing, so only a move up counts.
class Follower {
  #box;
  #following = true;
  #top = 0;

  constructor(box) {
    this.#box = box;
    box.addEventListener("scroll", () => this.#look());
    box.addEventListener("load", () => this.keepUp(), true);  // An image has got its height.
    new ResizeObserver(() => this.keepUp()).observe(box);
  }

  // Makes a change to the content, and then scrolls if the reader was at the end.
  keepUp(change = () => {}) {
    this.#look();
    change();
    if (this.#following) this.#box.scrollTop = this.#box.scrollHeight;
    this.#top = this.#box.scrollTop;
  }

  resume() {
    this.#box.scrollTop = this.#box.scrollHeight;
    this.#look();
  }

  rewind() {
    this.#box.scrollTop = 0;
    this.#following = false;
  }

  #look() {
    const {scrollHeight, scrollTop, clientHeight} = this.#box;
    if (scrollHeight - scrollTop - clientHeight < 8) this.#following = true;
    else if (scrollTop < this.#top) this.#following = false;
    this.#top = scrollTop;
  }
}
