"""`python -m kmm.crds`, from the top of the checkout, rewrites the chart's generated files."""

from pathlib import Path

from kmm.crds.files import files

for name, text in files().items():
    Path("charts/kmm", name).write_text(text)
