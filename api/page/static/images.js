// The images that will go with the next message. They come from the button, from a paste or from a drop.
//
// An image has a name, the data URL that the model is sent, and that of a thumbnail. Every request repeats all of a
// chat's images, and a tab can store only a few megabytes, so a large file is scaled down here first.

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const LARGE_FILE_BYTES = 2 ** 19;
const LONGEST_SIDE = 2048;
const THUMBNAIL_SIDE = 320;

let attached = [];
let attaching = Promise.resolve(); // It is settled once every file that has been given has been read.

function attachFiles(files) {
  showText("image-refusal", "");
  for (const file of files) {
    attaching = attaching
      .then(() => readImage(file))
      .then((image) => showAttached([...without(attached, [image]), image]))
      .catch(() => showText("image-refusal", `${file.name} is not an image that this browser can read.`));
  }
  $("question").focus();
}

async function readImage(file) {
  const bitmap = await createImageBitmap(file); // This turns a photo as its rotation tag says.
  const isKept = file.size <= LARGE_FILE_BYTES && SENT_AS_THEY_ARE.includes(file.type);
  const url = isKept ? await dataUrlOf(file) : jpegOf(bitmap, LONGEST_SIDE);
  const thumbnail = jpegOf(bitmap, THUMBNAIL_SIDE);
  bitmap.close();
  return { name: file.name, url, thumbnail };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

// What is transparent becomes white, where a JPEG would make it black.
function jpegOf(bitmap, longestSide) {
  const scale = Math.min(1, longestSide / Math.max(bitmap.width, bitmap.height));
  const canvas = element("canvas");
  canvas.width = Math.max(1, Math.round(scale * bitmap.width));
  canvas.height = Math.max(1, Math.round(scale * bitmap.height));
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

const without = (images, unwanted) => images.filter(({ url }) => !unwanted.some((image) => image.url === url));

const thumbnailOf = ({ name, thumbnail }) => Object.assign(element("img"), { src: thumbnail, alt: name, title: name });

function showAttached(images) {
  attached = images;
  const removable = (image) => {
    const remove = Object.assign(element("button", "×"), { type: "button", ariaLabel: `Remove ${image.name}` });
    remove.onclick = () => {
      showAttached(without(attached, [image]));
      $("question").focus();
    };
    return element("li", thumbnailOf(image), remove);
  };
  $("attached").replaceChildren(...images.map(removable));
}

$("attach").onclick = () => $("files").click();

$("files").onchange = () => {
  attachFiles([...$("files").files]);
  $("files").value = ""; // The same file can then be chosen again.
};

addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // An office program copies its text together with a picture of that text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachFiles([...files]);
});

// A file can be dropped anywhere, since the browser would otherwise leave the page to show it.
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});

addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attachFiles([...event.dataTransfer.files]);
});
