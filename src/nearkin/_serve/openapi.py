"""The OpenAPI schema, which includes the columns of the model that is being served."""

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from nearkin._core.model import Model
from nearkin._schema.column import Column
from nearkin._serialization import State
from nearkin._serve.api import RequestBody
from nearkin._serve.explanation_schema import Explanation
from nearkin._serve.form import list_labels

MAX_EXAMPLES = 20


def build_openapi_schema(app: FastAPI, model: Model | None) -> State:
    """Return the OpenAPI document of `app`, with the request, explanation and error schemas added.

    If `model` is not None, it also describes that model's input columns and predictions.
    """
    schema = get_openapi(title=app.title, version=app.version, routes=app.routes)
    request_schema = RequestBody.model_json_schema()
    (filter_schema,) = request_schema.pop("$defs").values()
    request_schema["properties"]["among"]["anyOf"][0] = _build_reference("Among")  # Pydantic would use the class name.
    schemas = {"Among": filter_schema, "Question": request_schema, "Error": _ERROR_SCHEMA}
    explanation_schema = Explanation.model_json_schema(ref_template="#/components/schemas/{model}")
    schemas |= explanation_schema.pop("$defs") | {"Explanation": explanation_schema}
    schema["paths"]["/explain"]["post"]["responses"]["200"]["content"] = _build_json_content("Explanation")
    for path in ("/predict", "/explain"):
        operation = schema["paths"][path]["post"]
        operation["requestBody"] = {"required": True, "content": _build_json_content("Question")}
        operation["responses"]["413"] = {
            "description": "Too many bytes or rows",
            "content": _build_json_content("Error"),
        }
        operation["responses"]["422"] = {
            "description": "A mistake in the request",
            "content": _build_json_content("Error"),
        }
    if model is not None:
        request_schema["properties"]["rows"]["items"] = _build_reference("Row")
        column_schemas = {column.name: _build_column_schema(column) for column in model.schema.source_columns}
        schemas["Row"] = _build_object_schema(column_schemas)
        prediction_schema = _build_prediction_schema(model)
        prediction_schema["properties"]["reasons"] = {"type": "array", "items": _build_reason_schema(model)}
        schemas["Predictions"] = _build_object_schema({"predictions": {"type": "array", "items": prediction_schema}})
        schema["paths"]["/predict"]["post"]["responses"]["200"]["content"] = _build_json_content("Predictions")
        schema["info"]["description"] = f"Predicts {model.target.name} from the nearest stored rows."
    return schema | {"components": {"schemas": schemas}}


_ERROR_SCHEMA = {
    "type": "object",
    "properties": {"detail": {"type": "string"}, "row": {"type": "integer"}, "column": {"type": "string"}},
    "required": ["detail"],
}


def _build_reference(name: str) -> State:
    """Return a `$ref` to the component schema called `name`."""
    return {"$ref": f"#/components/schemas/{name}"}


def _build_json_content(name: str) -> State:
    """Return an OpenAPI `content` object for a JSON body with the component schema called `name`."""
    return {"application/json": {"schema": _build_reference(name)}}


def _build_object_schema(properties: State) -> State:
    """Return the JSON schema of an object in which all of `properties` are required."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def _build_column_schema(column: Column) -> State:
    """Return the JSON schema of one value of `column` in a request row."""
    if column.is_vector:
        vector_length = column.span_length - 1
        return {
            "type": ["array", "null"],
            "items": {"type": "number"},
            "minItems": vector_length,
            "maxItems": vector_length,
        }
    json_types = ["boolean"] if column.type_name == "boolean" else ["number"] if column.is_numeric else []
    schema = {"type": [*json_types, "string", "null"], "description": f"{column.type_name}; null if unknown"}
    return schema | ({"examples": labels[:MAX_EXAMPLES]} if (labels := list_labels(column)) else {})


def _build_reason_schema(model: Model) -> State:
    """Return the JSON schema of one of a prediction's reasons, which /predict gives on request."""
    properties: State = {"column": {"type": "string"}, "value": {"type": ["string", "null"]}}
    properties |= {"contribution": {"type": "number"}, "average": {"type": "number"}}
    classes = model.target.classes
    return _build_object_schema(properties | ({} if classes is None else {"class": {"enum": classes.tolist()}}))


def _build_prediction_schema(model: Model) -> State:
    """Return the JSON schema of one item of the /predict response for `model`."""
    number_schema, flags_schema = {"type": ["number", "null"]}, {"type": "array", "items": {"type": "string"}}
    if model.target.classes is None:
        return _build_object_schema(
            {"prediction": number_schema, "lower": number_schema, "upper": number_schema, "flags": flags_schema}
        )
    labels = model.target.classes.tolist()
    probabilities_schema = _build_object_schema(dict.fromkeys(map(str, labels), number_schema)) | {
        "type": ["object", "null"]
    }
    set_schema = {"type": ["array", "null"], "items": {"enum": labels}}
    return _build_object_schema(
        {
            "prediction": {"enum": [*labels, None]},
            "probabilities": probabilities_schema,
            "set": set_schema,
            "flags": flags_schema,
        }
    )
