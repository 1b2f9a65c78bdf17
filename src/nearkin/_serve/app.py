"""The FastAPI application: its routers, error handlers and security middleware."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

import nearkin
from nearkin._serve import api, downloads, executors, forecast_page, model_page, openapi, page, start, table_page
from nearkin._serve.errors import add_error_handlers
from nearkin._serve.fitted_models import FittedModels
from nearkin._serve.guards import SecurityMiddleware
from nearkin._serve.served_model import ModelHolder


def make_app(
    model_holder: ModelHolder,
    temp_directory: Path,
    *,
    token: str | None = None,
) -> FastAPI:
    """Create the application that serves the current model of `model_holder`.

    `temp_directory` holds temporary uploads and downloads. If `model_holder` is a `FittedModels`, users can upload
    tables and fit models to them. `token` configures `SecurityMiddleware`.
    """
    # `openapi_url=None` also disables FastAPI's documentation pages, which load scripts from other hosts.
    app = FastAPI(title="nearkin", version=nearkin.__version__, openapi_url=None)
    app.state.model_holder = model_holder
    app.include_router(api.create_api_router(model_holder))
    can_fit = isinstance(model_holder, FittedModels)
    app.include_router(page.create_page_router(model_holder, can_fit), include_in_schema=False)
    app.include_router(table_page.create_table_router(temp_directory, can_fit), include_in_schema=False)
    app.include_router(model_page.create_model_router(can_fit), include_in_schema=False)
    app.include_router(downloads.create_download_router(temp_directory), include_in_schema=False)
    if isinstance(model_holder, FittedModels):
        app.include_router(start.create_start_router(model_holder), include_in_schema=False)
        app.include_router(forecast_page.create_forecast_router(model_holder.workspace), include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("nearkin._serve", "static")]))

    @app.get("/openapi.json", include_in_schema=False)
    async def get_openapi_schema(model: str | None = None) -> Response:
        named_model = (await model_holder.get_model(model)).model if model or model_holder.current else None
        return JSONResponse(await executors.INTERACTIVE.run(openapi.build_openapi_schema, app, named_model))

    @app.get("/model-id", include_in_schema=False)
    async def get_current_model_id() -> Response:
        """Return the ID of the model loaded from the served file, which open pages poll; null if no file is served."""
        return JSONResponse(model_holder.require_model().id if model_holder.is_watching_file else None)

    add_error_handlers(app)
    app.add_middleware(SecurityMiddleware, token=token)
    return app
