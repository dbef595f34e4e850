// What outlives a reload. It is in sessionStorage, so each tab has its own, until it is closed.
//
// The item "key" is the API key. The item "stoker-chat" is JSON, whose version 1 has:
//   turns     the conversation, each turn a chat `message` with, for a reply, its `facts` line,
//             any `failure`, and the tool `results` typed for it
//   draft     the unsent message, as `text` and `images` (data: URLs)
//   settings  the text of each field of Settings, by name

const CHAT_VERSION = 1;

// A browser may forbid storage or have no room. Either way the page works on without it.
function writeItem(name, text) {
  try {
    sessionStorage.setItem(name, text);
    return true;
  } catch {
    return false;
  }
}

function readItem(name) {
  try {
    return sessionStorage.getItem(name);
  } catch {
    return null;
  }
}

// A replacer for JSON.stringify.
function withoutImages(name, value) {
  if (name === "images") return [];
  if (name === "content" && Array.isArray(value)) return value.find(part => part.type === "text").text;
  return value;
}

const stored = {
  key: () => readItem("key") ?? "",
  saveKey: key => writeItem("key", key),

  // Returns null if nothing is saved in a version that this page knows.
  chat() {
    try {
      const chat = JSON.parse(readItem("stoker-chat"));
      return chat?.version === CHAT_VERSION ? chat : null;
    } catch {
      return null;
    }
  },

  // Returns a warning if not all of it could be saved, and otherwise "".
  saveChat(chat) {
    const record = {version: CHAT_VERSION, ...chat};
    if (writeItem("stoker-chat", JSON.stringify(record))) return "";
    if (writeItem("stoker-chat", JSON.stringify(record, withoutImages))) {
      return "The images are too large for the browser to keep. A reload will keep only the text.";
    }
    return "The browser cannot save this chat, so a reload will lose what is new.";
  },
};
