import base64
import io

from PIL import Image

from vlm_server.api.client.media import part


def sent_dpi(image):
    data = base64.b64decode(part(image)["image_url"]["url"].partition(",")[2])
    return [round(dots) for dots in Image.open(io.BytesIO(data)).info.get("dpi", ())]


def test_a_fax_keeps_its_resolution_unless_it_was_resized(tmp_path):
    Image.new("1", (64, 32)).save(tmp_path / "fax.tiff", dpi=(204, 98), compression="group3")
    with Image.open(tmp_path / "fax.tiff") as fax:
        assert sent_dpi(fax) == [204, 98]
        assert sent_dpi(fax.resize((64, 67))) == []
