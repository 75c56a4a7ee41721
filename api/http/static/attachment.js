// An attached file, and its card with a preview and its token count.

import { counted, fromTemplate } from "./dom.js";
import { explained } from "./problems.js";
import { getJson, serverIdentity } from "./server.js";
import { deleteFile, loadFile, saveFile } from "./storage.js";

const MAX_MEGABYTES = 190; // in base64, this fills the server's limit on a request body
const VIDEO = /\.(mp4|m4v|mov|webm|mkv|avi)$/i;

export class Attachment {
  isStored = true; // false once the browser has refused to store it

  static fromFile(file, onStoreFailed) {
    const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
    const isVideo = file.type.startsWith("video/") || VIDEO.test(file.name);
    const added = new Attachment({ id, name: file.name, isVideo }, dataUrl(file));
    const store = async (url) => {
      if (added.isDiscarded) return;
      added.isStored = await saveFile(id, url);
      if (!added.isStored) onStoreFailed();
    };
    added.url.then(store, () => {});
    return added;
  }

  static restored(record) {
    const lost = `The browser did not keep ${record.name}. Attach it again, in a new chat if it was sent.`;
    const url = loadFile(record.id).then((found) => found ?? Promise.reject(new Error(lost)));
    return new Attachment(record, url);
  }

  constructor({ id, name, isVideo, figures }, url) {
    Object.assign(this, { id, name, isVideo, url, card: fromTemplate("attachment") });
    this.find(".name").textContent = this.find(".name").title = name;
    this.find(".preview").dataset.kind = name.split(".").pop().slice(0, 4);
    this.find(".remove").ariaLabel = `Remove ${name}`;
    if (figures) this.showFigures(figures);
    const image = this.find("img");
    image.onerror = () => image.remove(); // a PDF, a video, or a format that only the server reads
    url.then(
      (source) => (image.src = source),
      (error) => [image.remove(), this.showError(error)],
    );
  }

  toJSON() {
    return { id: this.id, name: this.name, isVideo: this.isVideo, figures: this.figures };
  }

  discard() {
    this.isDiscarded = true;
    deleteFile(this.id);
  }

  async part(detail) {
    const url = await this.url;
    const type = this.isVideo ? "video_url" : "image_url"; // the server knows a PDF by its bytes
    return { type, [type]: this.isVideo ? { url } : { url, detail } };
  }

  /** Returns the file's entries of /tokenize/media. It asks again for another model or detail. */
  media(detail) {
    const wanted = detail + serverIdentity();
    if (wanted !== this.askedFor) {
      this.askedFor = wanted;
      this.entries = this.tokenize(detail);
    }
    return this.entries;
  }

  async tokenize(detail, preview) {
    const messages = [{ role: "user", content: [await this.part(detail)] }];
    return (await getJson("tokenize/media", { messages, preview })).media;
  }

  /** Brings the card up to date, and tries again if the last failure was temporary. */
  async count(detail) {
    const entries = this.media(detail);
    try {
      const media = await entries;
      if (entries !== this.entries || entries === this.shownEntries) return;
      this.shownEntries = entries;
      this.showFigures(described(media));
    } catch (error) {
      if (entries !== this.entries) return;
      if (error.isTemporary) this.askedFor = null;
      this.showError(error);
    }
  }

  /** Returns the data URL of one of its pages. The server draws what the browser cannot. */
  async picture(page, pages, detail) {
    const image = this.find("img");
    await this.url;
    const isShown = await image?.decode().then(() => true, () => false);
    return pages === 1 && isShown ? image.src : (await this.tokenize(detail, page))[page].preview;
  }

  showFigures(figures) {
    [this.figures, this.error] = [figures, null];
    this.find(".cost summary").textContent = figures[0];
    this.find(".cost p").textContent = figures.slice(1).join("\n");
    this.showStatus("");
  }

  showError(error) {
    this.error = error;
    this.showStatus(error.isTemporary ? "Waiting for the server…" : explained(error));
  }

  showStatus(text) {
    this.find(".status").textContent = text;
    this.find(".cost").hidden = Boolean(text);
    this.card.classList.toggle("refused", this.isRefused);
  }

  get isRefused() {
    return Boolean(this.error) && !this.error.isTemporary;
  }

  find(selector) {
    return this.card.querySelector(selector);
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_MEGABYTES * 2 ** 20) {
      throw new Error(`The file ${file.name} is larger than ${MAX_MEGABYTES} MiB.`);
    }
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`The file ${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** Summarises the entries of /tokenize/media in a headline and its details. A PDF has one for each page. */
function described(media) {
  const total = (key) => sum(media.map((entry) => entry[key]));
  const buckets = (kind, used) => {
    const sizes = media.flatMap((entry) => entry[`${kind}_buckets`]);
    const runs = [...new Set(sizes)].map((size) => {
      const times = sizes.filter((other) => other === size).length;
      return times > 1 ? `${times}×${size}` : size;
    });
    return `${runs.join(" + ")}, ${Math.round(100 * (1 - used / sum(sizes)))}% padding`;
  };
  const [tokens, patches] = [total("tokens"), total("patches")];
  const sizes = new Set(media.map((entry) => entry.resized.join("×")));
  return [
    (media.length > 1 ? `${counted(media.length, "page")}, ` : "") + counted(tokens, "token"),
    `Seen as ${[...sizes].join(" and ")}`,
    `${counted(patches, "patch", "patches")} in ${counted(total("views"), "view")}`,
    `Vision buckets ${buckets("vision", patches)}`,
    `Prefill buckets ${buckets("prefill", tokens)}`,
  ];
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
