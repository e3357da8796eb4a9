"""Listing S3 a page at a time. s3fs holds all pages, and botocore takes longer to parse one than to get it."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any
from xml.etree import ElementTree

from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.locations import filesystem


def s3_objects(location: str, *, recursive: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object's name below the location, and what fsspec would say of it."""
    fs, path = filesystem(location)
    bucket, _, key = path.partition("/")
    prefix = f"{key.rstrip('/')}/" if key else ""
    request = {"Bucket": bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
    fs.s3.meta.events.register("before-parse.s3.ListObjectsV2", _take_objects, unique_id="fvflow-listing")
    while True:
        page = with_backoff(fs.call_s3)("list_objects_v2", **request)
        for each in page.get("Contents", ()):
            yield each["Key"][len(prefix) :], each | {"size": each["Size"]}
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


def _take_objects(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """Read the objects out of a page, and leave the rest of it, or any that is not in order, to botocore."""
    with suppress(ElementTree.ParseError, KeyError, TypeError, ValueError):
        page = ElementTree.fromstring(response_dict["body"])
        objects = [_object(each) for each in page if each.tag.endswith("Contents")]
        if objects:
            page[:] = [each for each in page if not each.tag.endswith("Contents")]
            response_dict["body"], customized_response_dict["Contents"] = ElementTree.tostring(page), objects


def _object(element: ElementTree.Element) -> dict[str, Any]:
    cells = {each.tag.rpartition("}")[2]: each.text or "" for each in element}
    return cells | {"Size": int(cells["Size"]), "LastModified": datetime.fromisoformat(cells["LastModified"])}
