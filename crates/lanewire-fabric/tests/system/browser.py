"""Chromium without a window or a network, driven through its debugging pipe."""

import base64
import json
import os
import select
import signal
import subprocess
import tempfile

from bed import WATCHDOG

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Going back then loads the page again, as it does once a browser has dropped it.
    "--disable-back-forward-cache",
    "--disable-smooth-scrolling",
    "--remote-debugging-pipe",
]

KEY_CODES = {
    "Backspace": 8,
    "Tab": 9,
    "Enter": 13,
    "Escape": 27,
    "PageUp": 33,
    "PageDown": 34,
    "End": 35,
    "Home": 36,
    "ArrowLeft": 37,
    "ArrowUp": 38,
    "ArrowRight": 39,
    "ArrowDown": 40,
}


class Browser:
    def __init__(self):
        self.profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        flags = [
            *FLAGS,
            f"--user-data-dir={self.profile.name}",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
        ]
        unshare = [
            "unshare",
            "--net",
            *([] if os.geteuid() == 0 else ["--map-current-user"]),
        ]
        # Chromium reads commands from descriptor 3 and answers on 4.
        script = 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
        self.process = subprocess.Popen(
            [*unshare, "sh", "-c", script, "sh", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.unread, self.events, self.last_id, self.session = b"", [], 0, {}

    def __enter__(self):
        try:
            target = self.call("Target.createTarget", url="about:blank")
            self.session = self.call("Target.attachToTarget", flatten=True, **target)
            for domain in ["Page", "Runtime", "Network", "Log"]:
                self.call(f"{domain}.enable")
            self.emulate()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate(timeout=WATCHDOG)
        self.profile.cleanup()

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], WATCHDOG)[0], (
                "the browser does not answer"
            )
            chunk = self.process.stdout.read(1 << 20)
            assert chunk, "the browser has ended"
            self.unread += chunk
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **parameters):
        self.last_id += 1
        request = {
            "id": self.last_id,
            "method": method,
            "params": parameters,
            **self.session,
        }
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.last_id:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, *methods):
        return [
            event["params"] for event in self.events if event.get("method") in methods
        ]

    def emulate(self, width=1440, height=900, phone=False, **media):
        """Sets the screen, and media features such as `forced_colors="active"`."""
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=phone,
        )
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)
        features = [
            {"name": name.replace("_", "-"), "value": value}
            for name, value in media.items()
        ]
        self.call("Emulation.setEmulatedMedia", features=features)

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for_load()

    def go_back(self):
        history = self.call("Page.getNavigationHistory")
        entry = history["entries"][history["currentIndex"] - 1]
        self.events.clear()
        self.call("Page.navigateToHistoryEntry", entryId=entry["id"])
        self.wait_for_load()

    def wait_for_load(self):
        while not self.seen("Page.loadEventFired"):
            self.receive()
        self.wait_for_frame()

    def wait_for_frame(self):
        self.evaluate(
            "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )

    def evaluate(self, expression):
        outcome = self.call(
            "Runtime.evaluate",
            expression=expression,
            returnByValue=True,
            awaitPromise=True,
        )
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def each(self, selector, expression):
        """The value of an expression of `it`, for each element."""
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map((it) => {expression})"
        )

    def click(self, selector):
        first = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{first}.scrollIntoView({{block: 'nearest'}})")
        box = self.evaluate(f"{first}.getBoundingClientRect().toJSON()")
        self.click_at(*middle(box))

    def click_at(self, x, y):
        for kind in ["mousePressed", "mouseReleased"]:
            self.call(
                "Input.dispatchMouseEvent",
                type=kind,
                x=x,
                y=y,
                button="left",
                clickCount=1,
            )

    def boxes(self, selector):
        return self.each(selector, "it.getBoundingClientRect().toJSON()")

    def press(self, *keys):
        for key in keys:
            text = "\r" if key == "Enter" else "" if key in KEY_CODES else key
            event = {"key": key, "windowsVirtualKeyCode": KEY_CODES.get(key, 0)}
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def type_into(self, selector, text):
        self.each(selector, "(it.focus(), it.select())")
        self.call("Input.insertText", text=text)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def pixels(self, *areas):
        """The screen's colours in each (x, y, width, height), as a list of (red, green, blue)."""
        script = """(async (png, areas) => {
            const bytes = Uint8Array.from(atob(png), (letter) => letter.charCodeAt(0));
            const image = await createImageBitmap(new Blob([bytes]));
            const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d", {willReadFrequently: true});
            canvas.drawImage(image, 0, 0);
            return areas.map((area) => [...canvas.getImageData(...area).data]);
        })"""
        png = base64.b64encode(self.screenshot()).decode()
        return [
            list(zip(data[0::4], data[1::4], data[2::4], strict=True))
            for data in self.evaluate(f"{script}('{png}', {json.dumps(areas)})")
        ]


def middle(box):
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
