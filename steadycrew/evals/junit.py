"""The results of an eval as JUnit XML, with one test for each case."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from steadycrew.evals.results import CaseResult

# XML has no way to write these, even as references.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def as_junit(crew: str, results: Sequence[CaseResult], seconds: float) -> bytes:
    failures = sum(not one.passed for one in results)
    totals = _attributes(name=crew, tests=len(results), failures=failures, errors=0, time=f"{seconds:.3f}")
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals)
    for one in results:
        where = _attributes(file=one.source.file, line=one.source.line, time=f"{one.seconds:.3f}")
        test = ElementTree.SubElement(suite, "testcase", _attributes(classname=crew, name=one.name) | where)
        if not one.passed:
            first = next(difference for run in one.runs for difference in run.differences)
            failure = ElementTree.SubElement(test, "failure", _attributes(message=first.partition("\n")[0]))
            failure.text = _writable(one.failure())
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _attributes(**values: object) -> dict[str, str]:
    return {name: _writable(str(value)) for name, value in values.items()}


def _writable(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], text)
