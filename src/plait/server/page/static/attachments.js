// The pictures that will go with the next message: chosen, pasted or dropped.

import { element } from "./dom.js";

// Every turn sends the pictures again, so large ones are made smaller. Few models look at more than this.
const LONGEST_SIDE = 2048;
const SMALL_FILE = 2 ** 20;
const SENT_AS_THEY_ARE = ["image/jpeg", "image/png", "image/webp", "image/gif"];

export class Attachments {
  #list = document.getElementById("attached");
  #button = document.getElementById("attach");
  #limit = 0;
  #reading = 0;
  #onChange;
  #notify;

  constructor(onChange, notify) {
    this.#onChange = onChange;
    this.#notify = notify;
    const input = document.getElementById("files");
    this.#button.onclick = () => input.click();
    input.onchange = () => {
      this.#add([...input.files]);
      input.value = "";
    };
    const receive = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      this.#add([...files]);
    };
    document.getElementById("message").onpaste = (event) => {
      // Office programs put a picture of copied text beside the text.
      const { types, files } = event.clipboardData;
      if (!(types.includes("text/plain") && types.includes("text/html"))) receive(event, files);
    };
    document.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    document.ondrop = (event) => receive(event, event.dataTransfer.files);
  }

  get count() {
    return this.#list.children.length;
  }

  get isReading() {
    return this.#reading > 0;
  }

  allow(limit) {
    this.#limit = limit;
    this.#button.hidden = !limit;
  }

  // Empties the list, and returns its pictures as data URLs.
  take() {
    const urls = [...this.#list.querySelectorAll("img")].map((image) => image.src);
    this.#list.replaceChildren();
    this.#onChange();
    return urls;
  }

  async #add(files) {
    this.#notify("");
    this.#reading++;
    this.#onChange();
    for (const file of files) {
      try {
        if (!this.#limit) throw new Error("This model reads no images.");
        if (this.count >= this.#limit) throw new Error(`A conversation can have at most ${this.#limit} pictures.`);
        this.#show(await dataUrl(file), file.name);
      } catch (error) {
        this.#notify(error.message);
      }
    }
    this.#reading--;
    this.#onChange();
  }

  #show(src, name) {
    const remove = element("button", { ariaLabel: `Remove ${name}` }, ["×"]);
    const item = element("li", {}, [element("img", { src, alt: name }), remove]);
    remove.onclick = () => {
      item.remove();
      this.#onChange();
    };
    this.#list.append(item);
  }
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= SMALL_FILE && SENT_AS_THEY_ARE.includes(file.type)) return contentsOf(file);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function contentsOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
