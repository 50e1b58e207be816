from base64 import b64decode, b64encode
from io import BytesIO

from PIL import Image
from playwright.sync_api import expect

from tests.media.files import data_url, saved
from tests.models.vision.seeing import picture

PASTE = """(base64) => {
  const clipboardData = new DataTransfer();
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  clipboardData.items.add(new File([bytes], "pasted.png", { type: "image/png" }));
  document.getElementById("message").dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""
SMALL = picture(90, 60)


def test_pictures_are_attached_pasted_removed_and_sent(visit, serve, tiny):
    page = visit(serve(tiny("idefics3").folder))
    expect(page.locator("#attach")).to_be_visible()
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {"photo.jpg": saved(picture(3000, 600), "JPEG", exif=exif), "spare.png": saved(SMALL), "bad.png": b"text"}
    page.set_input_files("#files", [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])
    expect(page.locator("#notice")).to_contain_text("bad.png is not a picture")
    page.get_by_label("Remove spare.png").click()
    page.evaluate(PASTE, b64encode(saved(SMALL)).decode())
    expect(page.locator("#attached img")).to_have_count(2)
    page.fill("#message", "What is it?")
    with page.expect_response("**/completions") as answer:
        page.click("#send")
    photo, pasted, text = answer.value.request.post_data_json["messages"][0]["content"]
    assert (answer.value.status, pasted["image_url"]["url"], text["text"]) == (200, data_url(SMALL), "What is it?")
    assert Image.open(BytesIO(b64decode(photo["image_url"]["url"].partition(",")[2]))).size == (410, 2048)
    expect(page.locator("#attached img")).to_have_count(0)
    page.reload()
    expect(page.locator(".user img")).to_have_count(2)


def test_a_text_model_says_that_it_takes_no_pictures(visit, server):
    page = visit(server)
    expect(page.locator("#model")).not_to_be_empty()
    page.evaluate(PASTE, b64encode(saved(SMALL)).decode())
    expect(page.locator("#notice")).to_have_text("This model reads no images.")
    expect(page.locator("#attach")).to_be_hidden()
