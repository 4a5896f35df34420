// Images for the next message, whether they are pasted, dropped or chosen.

import { modelOf, notify, state, update } from "./state.js";

export const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_MIB = 20;

/** @type {(file: File) => Promise<string>} */
const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

/** Why the chat's model takes no image, if it takes none. */
export function imageRefusal() {
  const model = modelOf();
  return model?.capabilities.images ? "" : `${model?.id ?? "The model"} reads only text, so it cannot be sent images.`;
}

/** @param {File} file */
function refusal({ name, type, size }) {
  if (!IMAGE_TYPES.includes(type)) return `${name} is not a PNG, JPEG, WebP or GIF image.`;
  return imageRefusal() || (size > MOST_MIB << 20 ? `${name} is larger than ${MOST_MIB} MiB.` : "");
}

/** @param {File[]} files */
export async function attach(files) {
  for (const file of files) {
    const reason = refusal(file);
    if (reason) {
      notify(reason);
      continue;
    }
    try {
      (await createImageBitmap(file)).close();
      state.images.push(await dataUrl(file));
      update();
    } catch {
      notify(`${file.name} cannot be read as an image.`);
    }
  }
}

export function listenForImages() {
  addEventListener("paste", (event) => {
    const data = event.clipboardData;
    // A spreadsheet or a word processor copies a picture of the text along with it.
    if (!data?.files.length || (data.types.includes("text/html") && data.getData("text/plain"))) return;
    event.preventDefault();
    attach([...data.files]);
  });
  addEventListener("dragover", (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!event.dataTransfer?.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  });
}
