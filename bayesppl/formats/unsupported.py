"""Network formats that are recognized but not read, and how to convert each."""

# File extension -> the format's name, and the remedy.
UNSUPPORTED_FORMATS = {
    ".bayes": ("Bayes Server's", "export it from Bayes Server in another format"),
    ".bgum": ("pyAgrum's binary", "save it from pyAgrum as .bifxml"),
    ".cmp": ("AgenaRisk's", "export it from AgenaRisk in another format"),
    ".cmpx": ("AgenaRisk's", "export it from AgenaRisk in another format"),
    ".dsl": ("GeNIe's legacy DSL", "save it from GeNIe as .xdsl"),
    ".elv": ("Elvira's", "convert it to .net or .xmlbif"),
    ".erg": ("Ergo's", "open it in GeNIe and save it as .xdsl"),
    ".fg": ("libDAI's factor graph", "convert it to .uai"),
    ".hkb": ("Hugin's binary", "save it from Hugin as .net"),
    ".jgum": ("pyAgrum's JSON", "save it from pyAgrum as .bifxml"),
    ".neta": ("Netica's binary", "save it from Netica as .dne"),
    ".o3prm": ("aGrUM's O3PRM", "load it in pyAgrum and save it as .bifxml"),
    ".pgmx": ("OpenMarkov's ProbModelXML", "convert it to .net or .xmlbif"),
    ".pkl": ("Python's pickle", "load it in Python and pass it to bp.from_pgmpy or bp.from_pyagrum"),
    ".rda": ("R's data", "write it with bnlearn's write.bif, write.dsc or write.net"),
    ".rdata": ("R's data", "write it with bnlearn's write.bif, write.dsc or write.net"),
    ".rds": ("R's data", "write it with bnlearn's write.bif, write.dsc or write.net"),
    ".xbl": ("BayesiaLab's", "export it from BayesiaLab in another format"),
    ".xbn": ("MSBNx's XBN", "convert it to .dsc"),
}


def format_unsupported_error(extension: str) -> str:
    """Return the message for a file in the format that `extension` names."""
    name, remedy = UNSUPPORTED_FORMATS[extension]
    return f"{name} format ({extension}) is not supported; {remedy}"
