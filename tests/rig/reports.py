from prometheus_client.parser import text_string_to_metric_families


def explain(daemon, name):
    return daemon.http.get("/admin/explain", params={"name": name}).raise_for_status().json()


def targets_in(explained):
    return {each["target"]: each for each in explained["targets"]}


def findings_in(explained):
    return {(finding["code"], finding["subject"]): finding["text"] for finding in explained["findings"]}


class Scraped:
    def __init__(self, daemon):
        self.text = daemon.http.get("/metrics").raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels. There must be one."""
        found = [s.value for s in self.samples if s.name == f"llamasup_{name}" and labels.items() <= s.labels.items()]
        assert found, f"no {name} with {labels}"
        return sum(found)
