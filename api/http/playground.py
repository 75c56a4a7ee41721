"""The page at /, and its files under /playground/."""

from pathlib import Path

from fastapi import FastAPI, HTTPException, Response
from fastapi.responses import FileResponse

STATIC = Path(__file__).with_name("static")
HEADERS = {
    # This policy makes the browser refuse other hosts, inline scripts and strings assigned as HTML.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # otherwise a browser could mix old and new files after an upgrade
}


def add_routes(app: FastAPI) -> None:
    files = {path.name: path for path in STATIC.iterdir()}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(files["index.html"], headers=HEADERS)

    @app.get("/playground/{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], headers=HEADERS)
