"""What happens in a case. Every step is taken through the sidecar, and after delivery directly."""


class Step:
    def after(self, schema):
        """The schema that the following steps meet."""
        return schema

    async def through_sidecar(self, run):
        """Returns an answer, which `directly` is given."""
        raise NotImplementedError

    async def directly(self, run, answer):
        """Returns the differences that it saw."""
        return []

    def describe(self, schema):
        raise NotImplementedError

    def simpler(self):
        """Steps that each lack one thing of this one."""
        return ()

    def but(self, **changes):
        """Itself with another format, column list, settings or wrapping, if it has those."""
        return self
