"""Write digits.zip: scikit-learn's 1,797 handwritten digits as 8x8 PNGs, in one folder for each digit."""

import io
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

CREDIT = """Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998).
From the UCI Machine Learning Repository, under CC BY 4.0: the part that scikit-learn ships as load_digits.
The values 0 to 16 were scaled to 0 to 255.
"""


def main() -> None:
    digits = load_digits()
    with zipfile.ZipFile(Path(__file__).with_name("digits.zip"), "w") as archive:
        archive.writestr(zipfile.ZipInfo("CREDIT.txt"), CREDIT)
        for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            png = io.BytesIO()
            Image.fromarray(np.round(pixels * 255 / 16).astype(np.uint8)).save(png, "PNG")
            archive.writestr(zipfile.ZipInfo(f"{label}/{index:04}.png"), png.getvalue())


if __name__ == "__main__":
    main()
