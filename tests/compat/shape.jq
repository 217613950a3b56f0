# Fails unless the input has every field of the shape in $released, with one of the types named there.

def kind: if type != "number" then type elif . == floor then "integer" else "float" end;

def breaks($shape; $path):
  kind as $kind
  | if ($shape | type) == "string" then
      select($kind | IN($shape | split("|")[]) | not) | "\($path) is \($kind), not \($shape)"
    elif $kind != ($shape | type) then "\($path) is \($kind), not \($shape | type)"
    elif . == [] then "\($path) is empty, so its items cannot be checked"
    elif $kind == "array" then .[] | breaks($shape[0]; "\($path)[]")
    else
      ($shape | keys[]) as $key
      | if has($key) then .[$key] | breaks($shape[$key]; "\($path).\($key)")
        else "\($path).\($key) is missing"
        end
    end;

[breaks($released[0]; "")] | unique | if . == [] then true else error(join("; ")) end
