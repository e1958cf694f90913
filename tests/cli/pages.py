"""A written page, read without a browser."""

import base64
import html
import json
import re
import zlib
from pathlib import Path

import numpy as np


class Page:
    def __init__(self, path="report.html"):
        self.source = Path(path).read_text(encoding="utf-8")
        self.body, _, scripts = self.source.partition('<script type="application/json" id="model">')
        model = json.loads(scripts.partition("</script>")[0])
        self.runs, self.charts = model["runs"], model["charts"]
        self.titles = re.findall(r"<h3>(.*?)</h3>", self.body)
        self.findings = self.text("findings")
        blocks = re.findall(r'id="values-\d+">(.*?)</script>', scripts)
        for chart, block in zip(self.charts, blocks, strict=True):
            for line, text in zip(chart["lines"], block.split(), strict=True):
                line["text"] = text

    def text(self, section):
        markup = re.search(rf'<section id="{section}".*?>(.*?)</section>', self.body, re.S)[1]
        return " ".join(html.unescape(re.sub(r"<.*?>", " ", markup)).split())

    def line(self, key, run=0):
        lines = (line for chart in self.charts for line in chart["lines"])
        return next(line for line in lines if (line["key"], line["run"]) == (key, run))

    def values(self, key, run=0):
        """What the page holds of a key, by step."""
        line = self.line(key, run)
        packed, arrays = zlib.decompress(base64.b64decode(line["text"])), []
        for kind in line["types"]:
            size = line["count"] * int(kind[1])
            planes = np.frombuffer(packed[:size], np.uint8).reshape(-1, line["count"])
            arrays.append(planes.T.copy().view(f"<{kind}").ravel())
            packed = packed[size:]
        steps = line["first"] + arrays[0].astype(np.int64).cumsum()
        return dict(zip(steps.tolist(), arrays[1].tolist(), strict=True))
