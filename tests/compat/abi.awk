# Turns the released header into a C file that compiles only against a header that agrees with it.
# It relies on cbindgen's layout, in which each field has a line of its own.

BEGIN {
    # Only the library fills these in, or the caller passes their size.
    grows["pincache_request"] = grows["pincache_entry"] = grows["pincache_stats"] = 1
    print "#include <pincache.h>"
    print "#define SAME_TYPE(a, b) __builtin_types_compatible_p(__typeof__(a), __typeof__(b))"
}

function require(condition, complaint) {
    printf "_Static_assert(%s, \"%s\");\n", condition, complaint
}

function last_word(text) {
    match(text, /[a-z_0-9]+;$/)
    return substr(text, RSTART, RLENGTH - 1)
}

function check_structure(    ours, theirs, i, values) {
    ours = "struct " structure
    theirs = "struct released_" structure
    print theirs " {\n" body "};"
    for (i = 1; i <= field_count; i++) {
        require("offsetof(" ours ", " fields[i] ") == offsetof(" theirs ", " fields[i] ")",
            structure "." fields[i] " moved")
        require("SAME_TYPE(((" ours " *) 0)->" fields[i] ", ((" theirs " *) 0)->" fields[i] ")",
            structure "." fields[i] " changed its type")
        values = values "old." fields[i] ", "
    }
    require("_Alignof(" ours ") == _Alignof(" theirs ")", structure " changed its alignment")
    if (structure in grows)
        return
    require("sizeof(" ours ") == sizeof(" theirs ")", structure " changed its size")
    # A field in the padding changes no size, but -Wextra finds it missing here.
    print ours " copy_" structure "(" theirs " old) { return (" ours ") {" values "}; }"
}

/^ *(\/\/|\/\*|\*)/ { next }

/^#define PINCACHE_[A-Z_]+ / && $2 !~ /^PINCACHE_VERSION_/ {
    value = $0
    sub(/^#define [A-Z_]+ /, "", value)
    # Released programs may use a constant in `#if`.
    print "#if !defined " $2 " || " $2 " != " value "\n#error " $2 " changed\n#endif"
    next
}

/^struct [a-z_]+ [{]/ { structure = $2; body = ""; field_count = 0; next }
structure && /^[}]/ { check_structure(); structure = ""; next }
structure { body = body $0 "\n"; fields[++field_count] = last_word($0); next }

# A typedef or a function. Using its name first shows that it exists, and C allows a second
# declaration only with the same type.
declaration || /^[a-z].*pincache_/ && !/^struct [a-z_]+;/ {
    declaration = declaration $0 "\n"
    if (!/;$/)
        next
    if (match(declaration, /pincache_[a-z_]+[)]?[(]/)) {
        name = substr(declaration, RSTART, RLENGTH)
        gsub(/[()]/, "", name)
    } else {
        name = last_word($0)
    }
    printf "__typeof__(%s) *uses_%s;\n%s", name, name, declaration
    declaration = ""
}
