// An attached file, and its card with a preview and its token count.

import { getJson } from "./server.js";

const MAX_MEGABYTES = 190; // in base64, this fills the server's limit on a request body
const CLIP = /\.(mp4|m4v|mov|webm|mkv|avi)$/i;

export class Attachment {
  constructor(file, onRemove) {
    this.card = document.querySelector("#attachment").content.firstElementChild.cloneNode(true);
    this.card.querySelector(".name").textContent = this.name = file.name;
    this.card.querySelector(".preview").dataset.kind = file.name.split(".").pop().slice(0, 4);
    const remove = this.card.querySelector(".remove");
    remove.ariaLabel = `Remove ${file.name}`;
    remove.onclick = () => onRemove(this);
    this.isClip = file.type.startsWith("video/") || CLIP.test(file.name);
    this.url = dataUrl(file);
    const image = this.card.querySelector("img");
    image.onerror = () => image.remove(); // a PDF, a clip, or a format that only the server reads
    this.url.then((url) => (image.src = url), image.onerror);
  }

  async part(detail) {
    const url = await this.url;
    const type = this.isClip ? "video_url" : "image_url"; // the server knows a PDF by its bytes
    return { type, [type]: this.isClip ? { url } : { url, detail } };
  }

  async count(detail) {
    const latest = (this.counting = Symbol());
    let text;
    let refused = false;
    try {
      const messages = [{ role: "user", content: [await this.part(detail)] }];
      text = described((await getJson("tokenize/media", { messages })).media);
    } catch (error) {
      [text, refused] = [error.message.replace("messages[0].content[0]: ", ""), true];
    }
    if (latest !== this.counting) return;
    this.card.querySelector(".cost").textContent = text;
    this.card.classList.toggle("refused", refused);
  }
}

export function counted(number, noun, plural = `${noun}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_MEGABYTES * 2 ** 20) {
      throw new Error(`${file.name} is larger than ${MAX_MEGABYTES} MiB.`);
    }
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** Summarises the entries of /tokenize/media. A PDF has one for each page. */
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
  const shape = media.length > 1 ? counted(media.length, "page") : media[0].resized.join("×");
  return [
    `${counted(tokens, "token")} from ${counted(patches, "patch", "patches")}`,
    `Seen as ${shape}, in ${counted(total("views"), "view")}`,
    `Vision buckets ${buckets("vision", patches)}`,
    `Prefill buckets ${buckets("prefill", tokens)}`,
  ].join("\n");
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
