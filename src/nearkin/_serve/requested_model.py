"""FastAPI dependencies that give a route the model named by its request's `model` query parameter."""

from typing import Annotated

from fastapi import Depends, Request

from nearkin._serve.served_model import ModelHolder, ServedModel


async def get_requested_model(request: Request) -> ServedModel:
    """Return the model that `request` names, or the current model if it names none.

    Raises HTTP 409 if the model's file has been replaced, 410 if a fitted model has expired, and 503 if there is none.
    """
    model_holder: ModelHolder = request.app.state.model_holder
    return await model_holder.get_model(request.query_params.get("model"))


async def get_page_model(request: Request) -> ServedModel:
    """Like `get_requested_model`, but return the current model in place of one whose file has been replaced.

    The page's script sees that the model's ID differs from the one in the URL, and shows a notice.
    """
    model_holder: ModelHolder = request.app.state.model_holder
    return model_holder.require_model() if model_holder.is_watching_file else await get_requested_model(request)


RequestedModel = Annotated[ServedModel, Depends(get_requested_model)]  # for fragments, downloads and the API
PageModel = Annotated[ServedModel, Depends(get_page_model)]  # for whole pages
